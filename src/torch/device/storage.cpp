#include "torch/device/storage.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/host/host_stream.h"
#include "runtime/trace.h"
#include "torch/device/allocator.h"
#include "torch/device/engine_scope.h"
#include "torch/device/host_pool.h"
#include "torch/device/streams.h"

namespace anynpu::backend {
namespace {

// The streams that retain_freed_bytes_for() was given. PyTorch's streams live for ever.
struct StreamList {
  Stream* stream;
  const StreamList* next;
};
std::atomic<const StreamList*> g_retaining_streams{nullptr};
std::mutex g_recorded_streams_mutex;

trace::Block traced_block(const Allocation& allocation) {
  return {.owner = &allocation,
          .address = allocation.charge.address,
          .bytes = allocation.charge.requested,
          .device = allocation.memory->device()};
}

bool is_traced(const Allocation& allocation) {
  return trace::observed() && allocation.charge.requested > 0 && !is_forked_child();
}

Guarded<std::optional<std::vector<MemoryNote>>>& memory_notes() {
  static auto* const notes = new Guarded<std::optional<std::vector<MemoryNote>>>;
  return *notes;
}

// Tells PyTorch's profiler, if it follows memory. `bytes` is negative for a release.
void report_memory(int device, const void* address, int64_t bytes) {
  if (bytes == 0 || !c10::memoryProfilingEnabled()) return;
  const auto stats = npu_allocator().getDeviceStats(npu(device).index());
  const int64_t allocated = stats.allocated_bytes[0].current;
  c10::reportMemoryUsageToProfiler(const_cast<void*>(address), bytes, allocated,
                                   stats.reserved_bytes[0].current, npu(device));
  const MemoryNote note{address, allocated, std::max(allocated, stats.active_bytes[0].current),
                        &peek_current_stream(device)};
  const std::scoped_lock lock(memory_notes().mutex);
  if (memory_notes().value) memory_notes().value->push_back(note);
}

void release(void* context) {
  const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  allocation->memory->refund(allocation->charge);
  HostPool::release_captured(allocation->twin.data_ptr());
  if (is_traced(*allocation)) [[unlikely]] {
    trace::notify_even_if_unseen(&trace::Observer::freed, traced_block(*allocation),
                                 &peek_current_stream(allocation->memory->device()));
  }
  report_memory(allocation->memory->device(), allocation->charge.address,
                -static_cast<int64_t>(allocation->charge.block));
  for (Stream* stream : allocation->recorded_streams) retain_for_stream(allocation->twin, *stream);
  for (const StreamList* list = g_retaining_streams; list != nullptr; list = list->next) {
    retain_for_stream(allocation->twin, *list->stream);
  }
}

void replace_bytes(const c10::Storage& storage, c10::DataPtr data, size_t bytes) {
  if (const Allocation* old = allocation_of(storage.data_ptr())) {
    allocation_of(data)->format = old->format;
    allocation_of(data)->base_sizes = old->base_sizes;
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

}  // namespace

Allocation* allocation_of(const c10::DataPtr& data) {
  return data.cast_context<Allocation>(&release);
}

c10::DataPtr own_twin(c10::Storage twin, int device) {
  void* data = twin.data_ptr().get();
  DeviceMemory& memory = DeviceMemory::of(device);
  const DeviceMemory::Charge charge =
      with_torch_memory_errors([&] { return memory.charge(data, twin.nbytes()); });
  report_memory(device, data, static_cast<int64_t>(charge.block));
  auto* allocation = new Allocation{.twin = std::move(twin), .memory = &memory, .charge = charge};
  allocation->captured =
      any_stream_captures() && capture_of(peek_current_stream(device)) != nullptr;
  if (is_traced(*allocation)) [[unlikely]] {
    trace::notify_even_if_unseen(&trace::Observer::allocated, traced_block(*allocation),
                                 peek_current_stream(device));
  }
  return {data, allocation, &release, npu(device)};
}

c10::Storage storage_over(c10::Storage twin, int device) {
  const size_t bytes = twin.nbytes();
  return {c10::Storage::use_byte_size_t(), bytes, own_twin(std::move(twin), device),
          &npu_allocator(), /*resizable=*/true};
}

c10::Storage twin_of(const c10::Storage& storage) {
  if (const Allocation* allocation = allocation_of(storage.data_ptr())) return allocation->twin;
  return borrow_bytes(storage.data(), storage.nbytes(), engine_device(index_of(storage.device())),
                      storage);
}

c10::Storage borrow_bytes(const void* data, size_t bytes, c10::Device device, c10::Storage owner) {
  c10::DataPtr borrowed(
      const_cast<void*>(data), new c10::Storage(std::move(owner)),
      [](void* context) { delete static_cast<c10::Storage*>(context); }, device);
  return {c10::Storage::use_byte_size_t(), bytes, std::move(borrowed)};
}

void refresh_from_twin(const c10::Storage& storage) {
  const Allocation* allocation = allocation_of(storage.data_ptr());
  if (allocation == nullptr) return;
  const c10::Storage& twin = allocation->twin;
  if (twin.data() == storage.data() && twin.nbytes() == storage.nbytes()) return;

  // The old bytes are gone, so the storage is emptied first, in case the device is now full.
  const c10::Storage moved = twin;
  const int device = storage.device().index();
  replace_bytes(storage, allocate_on(device, 0), 0);
  replace_bytes(storage, own_twin(moved, device), moved.nbytes());
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  if (!storage.resizable())
    fail(ErrorCode::kParam, "Trying to resize storage that is not resizable");
  const int device = index_of(storage.device());
  c10::DataPtr data = allocate_on(device, bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0) {
    Stream& stream = current_stream(device);
    stream.copy(data.get(), storage.data(), kept);
    retain_for_stream(twin_of(storage), stream);
    retain_for_stream(allocation_of(data)->twin, stream);
  }
  replace_bytes(storage, std::move(data), bytes);
}

void record_stream(const c10::DataPtr& data, Stream& stream) {
  Allocation* allocation = allocation_of(data);
  if (allocation == nullptr || data.get() == nullptr) return;
  if (allocation->whole) return record_stream(allocation->whole.data_ptr(), stream);
  trace::notify(&trace::Observer::stream_recorded, traced_block(*allocation), stream);
  if (stream.as_host() == nullptr) {
    c10::impl::getDeviceGuardImpl(c10::kCUDA)
        ->recordDataPtrOnStream(allocation->twin.data_ptr(), as_cuda_stream(stream));
    return;
  }
  const std::scoped_lock lock(g_recorded_streams_mutex);
  auto& streams = allocation->recorded_streams;
  if (std::ranges::find(streams, &stream) == streams.end()) streams.push_back(&stream);
}

void erase_stream(const c10::DataPtr& data, Stream& stream) {
  Allocation* allocation = allocation_of(data);
  if (allocation == nullptr || data.get() == nullptr) return;
  if (allocation->whole) return erase_stream(allocation->whole.data_ptr(), stream);
  trace::notify(&trace::Observer::stream_erased, traced_block(*allocation), stream);
  const std::scoped_lock lock(g_recorded_streams_mutex);
  auto& streams = allocation->recorded_streams;
  streams.erase(std::remove(streams.begin(), streams.end(), &stream), streams.end());
}

void retain_for_stream(c10::Storage twin, Stream& stream) {
  if (HostStream* host = stream.as_host(); host != nullptr && !host->query()) {
    host->retain(std::make_shared<c10::Storage>(std::move(twin)));
  }
}

void retain_freed_bytes_for(Stream& stream) {
  if (stream.as_host() == nullptr) return;
  const StreamList* head = g_retaining_streams;
  for (const StreamList* list = head; list != nullptr; list = list->next) {
    if (list->stream == &stream) return;
  }
  auto* added = new StreamList{&stream, head};
  while (!g_retaining_streams.compare_exchange_weak(added->next, added)) {
  }
}

std::vector<MemoryNote> take_memory_notes(bool from_now_on) {
  const std::scoped_lock lock(memory_notes().mutex);
  auto notes = std::exchange(memory_notes().value, std::nullopt);
  if (from_now_on) memory_notes().value.emplace();
  return std::move(notes).value_or(std::vector<MemoryNote>());
}

}  // namespace anynpu::backend
