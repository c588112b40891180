#include "runtime/stream_registry.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>
#include <map>
#include <vector>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/trace.h"

namespace anynpu {
namespace {

using StreamMap = std::map<const void*, std::shared_ptr<Stream>>;

Guarded<StreamMap>& registry() {
  static auto* const streams = new Guarded<StreamMap>;
  return *streams;
}

std::array<std::atomic<Stream*>, kMaxDevices> g_default_streams{};

// Keeps the memory of the latest dead streams, or a stale handle would name the next new stream.
void retire(Stream* stream) {
  static std::array<std::atomic<void*>, 1024> retired{};
  static std::atomic<size_t> count{0};
  void* memory = dynamic_cast<void*>(stream);
  stream->~Stream();
  ::operator delete(retired[count++ % retired.size()].exchange(memory));
}

std::vector<std::shared_ptr<Stream>> streams_of(int device) {
  default_stream(device);  // Another device's may be the same CUDA stream, with work of ours.
  std::vector<std::shared_ptr<Stream>> found = all_streams();
  std::erase_if(found, [&](const auto& stream) { return stream->device() != device; });
  return found;
}

}  // namespace

Stream& default_stream(int device) {
  Engine& active = engine();
  check_device(device);
  std::atomic<Stream*>& slot = g_default_streams[device];
  if (slot == nullptr) {
    const std::shared_ptr<Stream> stream = active.make_stream(device, StreamKind::kDefault);
    const std::scoped_lock lock(registry().mutex);
    if (slot == nullptr) {
      registry().value.emplace(stream.get(), stream);
      slot = stream.get();
    }
  }
  return *slot;
}

std::shared_ptr<Stream> create_stream(int device, StreamKind kind) {
  Engine& active = engine();
  check_device(device);
  return enrol_stream(active.make_stream(device, kind));
}

std::shared_ptr<Stream> enrol_stream(std::unique_ptr<Stream> made) {
  std::shared_ptr<Stream> stream(made.release(), retire);
  const std::scoped_lock lock(registry().mutex);
  registry().value.emplace(stream.get(), stream);
  return stream;
}

std::vector<std::shared_ptr<Stream>> all_streams() {
  std::vector<std::shared_ptr<Stream>> all;
  const std::scoped_lock lock(registry().mutex);
  for (const auto& [handle, stream] : registry().value) all.push_back(stream);
  return all;
}

std::shared_ptr<Stream> find_stream(const void* handle) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().value.find(handle);
  return found != registry().value.end() ? found->second : nullptr;
}

void destroy_stream(Stream& stream) {
  if (&stream == g_default_streams.at(stream.device())) {
    fail(ErrorCode::kParam, "the default stream cannot be destroyed");
  }
  stream.wait();
  if (any_fault()) default_stream(stream.device()).lineage().follow(stream.lineage().past());
  StreamMap::node_type removed;  // Destroyed after the lock is released.
  const std::scoped_lock lock(registry().mutex);
  removed = registry().value.extract(&stream);
}

void synchronize_device(int device) {
  std::exception_ptr first_error;
  const std::vector<std::shared_ptr<Stream>> streams = streams_of(device);
  // On the cuda engine, these do work whose faults belong to other streams.
  for (const std::shared_ptr<Stream>& stream : streams) {
    if (stream->as_host() != nullptr) stream->wait();
  }
  for (const std::shared_ptr<Stream>& stream : streams) {
    try {
      stream->synchronize();
    } catch (const Error&) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  trace::notify(&trace::Observer::device_synchronized, device);
  if (first_error) std::rethrow_exception(first_error);
}

void drain_device(int device) {
  for (const std::shared_ptr<Stream>& stream : streams_of(device)) stream->wait();
}

}  // namespace anynpu
