#include "acl/core/contexts.h"

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "acl/core/handles.h"
#include "acl/core/status.h"
#include "runtime/devices.h"
#include "runtime/stream_registry.h"

namespace anynpu::acl {
namespace {

struct Context {
  static constexpr std::string_view kKind = "aclrtContext";
  explicit Context(int index) : device(index) {}
  int device;
};

struct Device {
  int opened = 0;
  aclrtContext default_context = nullptr;
};

struct State {
  std::mutex mutex;
  std::array<Device, kMaxDevices> devices;
  std::map<aclrtStream, aclrtContext> stream_owners;
};

State& state() {
  static auto* const instance = new State;
  return *instance;
}

std::atomic<bool> g_started_by_us{false};
std::array<std::atomic<bool>, kMaxDevices> g_used{};
thread_local aclrtContext t_context = nullptr;

void start_device(int device) {
  device_count();  // A bad setting is not a bad device.
  try {
    check_device(device);
  } catch (const Error& error) {
    throw StatusError(ACL_ERROR_RT_INVALID_DEVICEID, error.message());
  }
  if (!is_initialized()) g_started_by_us = true;
  engine();
}

aclrtContext default_context(int device) {
  const std::scoped_lock lock(state().mutex);
  aclrtContext& context = state().devices.at(device).default_context;
  if (context == nullptr) context = create<Context>(device);
  return context;
}

bool is_ours(aclrtStream stream) {
  const std::scoped_lock lock(state().mutex);
  return state().stream_owners.contains(stream);
}

std::shared_ptr<Stream> live_stream(aclrtStream handle) {
  std::shared_ptr<Stream> stream = find_stream(handle);
  if (!stream) {
    throw StatusError(ACL_ERROR_RT_STREAM_CONTEXT, "stream must be a live aclrtStream, got ",
                      handle, ", which was destroyed or never created");
  }
  return stream;
}

void end_context(aclrtContext context) {
  const int device = take<Context>("context", context)->device;
  std::vector<aclrtStream> streams;
  {
    const std::scoped_lock lock(state().mutex);
    std::erase_if(state().stream_owners, [&](const auto& entry) {
      if (entry.second == context) streams.push_back(entry.first);
      return entry.second == context;
    });
  }
  for (aclrtStream stream : streams) destroy_stream(*live_stream(stream));
  drain_device(device);
}

}  // namespace

void open_device(int device) {
  start_device(device);
  {
    const std::scoped_lock lock(state().mutex);
    ++state().devices.at(device).opened;
  }
  set_thread_context(default_context(device));
}

void close_device(int device) {
  start_device(device);
  aclrtContext context = nullptr;
  {
    const std::scoped_lock lock(state().mutex);
    Device& entry = state().devices.at(device);
    if (entry.opened == 1) std::swap(context, entry.default_context);
    if (entry.opened > 0) --entry.opened;
  }
  if (context != nullptr) end_context(context);
}

aclrtContext create_context(int device) {
  start_device(device);
  aclrtContext context = create<Context>(device);
  set_thread_context(context);
  return context;
}

void destroy_context(aclrtContext context) {
  const int device = find<Context>("context", context)->device;
  {
    const std::scoped_lock lock(state().mutex);
    if (context == state().devices.at(device).default_context) {
      fail(ErrorCode::kParam, "a default context cannot be destroyed: call aclrtResetDevice");
    }
  }
  end_context(context);
}

void set_thread_context(aclrtContext context) {
  set_current_device(find<Context>("context", context)->device);
  t_context = context;
}

aclrtContext thread_context() {
  const int device = thread_device();
  // A framework may have changed the thread's device since.
  const bool current = is_live(t_context) && find<Context>("context", t_context)->device == device;
  return current ? t_context : default_context(device);
}

int thread_device() {
  if ((g_started_by_us || !is_initialized()) && !is_live(t_context)) {
    throw StatusError(ACL_ERROR_RT_CONTEXT_NULL,
                      "this thread has no device: call aclrtSetDevice or aclrtSetCurrentContext");
  }
  g_used.at(current_device()) = true;
  return current_device();
}

aclrtStream create_context_stream() {
  aclrtContext context = thread_context();
  aclrtStream stream = create_stream(thread_device()).get();
  const std::scoped_lock lock(state().mutex);
  state().stream_owners.emplace(stream, context);
  return stream;
}

void destroy_context_stream(aclrtStream stream) {
  const std::shared_ptr<Stream> live = live_stream(not_null("stream", stream));
  {
    const std::scoped_lock lock(state().mutex);
    if (state().stream_owners.erase(stream) == 0) {
      fail(ErrorCode::kParam, "only a stream from aclrtCreateStream can be destroyed");
    }
  }
  destroy_stream(*live);
}

std::shared_ptr<Stream> stream_of(aclrtStream stream) {
  if (stream == nullptr) return live_stream(&default_stream(thread_device()));
  std::shared_ptr<Stream> live = live_stream(stream);
  if (is_ours(stream)) thread_device();
  engine();  // Refuses a forked child.
  g_used.at(live->device()) = true;
  return live;
}

void drain_used_devices() {
  for (int device = 0; device < kMaxDevices; ++device) {
    if (g_used.at(device)) drain_device(device);
  }
}

}  // namespace anynpu::acl
