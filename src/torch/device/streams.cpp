#include "torch/device/streams.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <map>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/hooks.h"
#include "runtime/stream_registry.h"
#include "runtime/trace.h"
#include "torch/device/graph_capture.h"
#include "torch/device/held_streams.h"

namespace anynpu::backend {
namespace {

constexpr c10::StreamId kPoolSize = 32;
constexpr c10::StreamId kFirstNormalId = 3 * kPoolSize;
constexpr c10::StreamId kFirstHighPriorityId = 4 * kPoolSize;

struct Pool {
  std::array<std::atomic<Stream*>, 2 * kPoolSize> streams{};  // Made on first use.
  std::array<std::atomic<uint32_t>, 2> turn{};
};
std::array<Pool, kMaxDevices> g_pools;

// Tensors may remember a stream, so PyTorch never lets go of one that it has seen.
Guarded<std::map<c10::StreamId, std::shared_ptr<Stream>>>& known_streams() {
  static auto* const streams = new Guarded<std::map<c10::StreamId, std::shared_ptr<Stream>>>;
  return *streams;
}

c10::StreamId keep(std::shared_ptr<Stream> stream) {
  const auto address = reinterpret_cast<c10::StreamId>(stream.get());
  const std::scoped_lock lock(known_streams().mutex);
  known_streams().value.emplace(address, std::move(stream));
  return address;
}

Stream& pooled(int device, c10::StreamId id) {
  std::atomic<Stream*>& slot = g_pools[device].streams[id - kFirstNormalId];
  if (slot == nullptr) {
    const std::shared_ptr<Stream> made = create_stream(
        device, id < kFirstHighPriorityId ? StreamKind::kNormal : StreamKind::kHighPriority);
    if (Stream* none = nullptr; slot.compare_exchange_strong(none, made.get())) {
      keep(made);
      trace::notify(&trace::Observer::stream_created, *made);
    } else {
      destroy_stream(*made);
    }
  }
  return *slot;
}

c10::Stream c10_stream(int device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, npu(device), id);
}

struct Current {
  c10::StreamId id = 0;
  Stream* stream = nullptr;  // Null for the default stream.
};
thread_local std::array<Current, kMaxDevices> t_current{};
thread_local const Stream* t_current_on_cuda = nullptr;

std::atomic<SyncDebugMode> g_sync_debug_mode{SyncDebugMode::kOff};

}  // namespace

int index_of(c10::Device device) {
  if (!device.is_privateuseone()) fail(ErrorCode::kValue, "Expected a npu device, got ", device);
  const int index = device.has_index() ? device.index() : current_device();
  check_device(index);
  return index;
}

Stream& runtime_stream(c10::Stream stream) {
  const int device = index_of(stream.device());
  const c10::StreamId id = stream.id();
  if (id == 0) return default_stream(device);
  if (id >= kFirstNormalId && id < kFirstHighPriorityId + kPoolSize) return pooled(device, id);
  {
    const std::scoped_lock lock(known_streams().mutex);
    const auto found = known_streams().value.find(id);
    if (found != known_streams().value.end() && found->second->device() == device) {
      return *found->second;
    }
  }
  fail(ErrorCode::kValue, "npu:", device, " has no stream with id ", id);
}

Stream& peek_current_stream(int device) {
  Stream& fallback = default_stream(device);  // Checks the device, and use after a fork.
  Stream* chosen = t_current[device].stream;
  return chosen != nullptr ? *chosen : fallback;
}

Stream& current_stream(int device) {
  Stream& stream = peek_current_stream(device);
  if (GraphCapture* graph = graph_capture_of(stream)) graph->note_launch(stream);
  if (any_stream_is_held()) wait_while_held(current_c10_stream(device));
  return stream;
}

c10::Stream current_c10_stream(int device) { return c10_stream(device, t_current.at(device).id); }

c10::Stream exchange_stream(c10::Stream stream) {
  const int device = index_of(stream.device());
  const c10::Stream previous = current_c10_stream(device);
  if (stream.id() == previous.id()) return previous;

  Stream& chosen = runtime_stream(stream);
  t_current[device] = {.id = stream.id(), .stream = &chosen};
  if (chosen.as_host() == nullptr && device == current_device()) make_current_on_cuda(chosen);
  return previous;
}

c10::Stream pool_stream(int device, bool high_priority) {
  const uint32_t turn = g_pools.at(device).turn[high_priority ? 1 : 0]++;
  return c10_stream(device,
                    (high_priority ? kFirstHighPriorityId : kFirstNormalId) + (turn % kPoolSize));
}

c10::Stream external_stream(const void* handle) {
  std::shared_ptr<Stream> stream = find_stream(handle);
  if (!stream) fail(ErrorCode::kPointer, handle, " is not the handle of a live npu stream");
  const int device = stream->device();
  return c10_stream(device, keep(std::move(stream)));
}

// To c10, the id of a CUDA stream that it did not create is its handle, and 0 is the default one.
c10::Stream as_cuda_stream(const Stream& stream) {
  const c10::Device gpu(c10::kCUDA,
                        static_cast<c10::DeviceIndex>(physical_device(stream.device())));
  return c10::Stream(c10::Stream::UNSAFE, gpu, reinterpret_cast<c10::StreamId>(stream.native()));
}

void make_current_on_cuda(const Stream& stream) {
  if (t_current_on_cuda == &stream) return;
  const c10::impl::DeviceGuardImplInterface* cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
  const c10::Stream cuda_stream = as_cuda_stream(stream);
  cuda->setDevice(cuda_stream.device());
  cuda->exchangeStream(cuda_stream);
  t_current_on_cuda = &stream;
}

SyncDebugMode sync_debug_mode() { return g_sync_debug_mode; }

void set_sync_debug_mode(SyncDebugMode mode) { g_sync_debug_mode = mode; }

void synchronize_visibly(Stream& stream) {
  refuse_in_capture(stream, "synchronizing, or a blocking copy,");
  refuse_wait_during_captures();
  constexpr const char* kMessage = "called a synchronizing NPU operation";
  if (sync_debug_mode() == SyncDebugMode::kError) fail(ErrorCode::kAcl, kMessage);
  if (sync_debug_mode() == SyncDebugMode::kWarn) hooks().warn(kMessage);
  stream.synchronize();
  trace::notify(&trace::Observer::stream_synchronized, stream);
}

}  // namespace anynpu::backend
