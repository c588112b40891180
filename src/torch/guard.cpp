#include "torch/guard.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "runtime/devices.h"
#include "runtime/stream_registry.h"
#include "runtime/trace.h"
#include "torch/compat.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/graph/events.h"

namespace anynpu::backend {
namespace {

using trace::Observer;

StreamEvent& event_of(void* handle) { return *static_cast<StreamEvent*>(handle); }

thread_local StreamEvent* t_adopted = nullptr;

// What torch.Stream, torch.Event, torch.accelerator and the autograd engine call.
struct Guard final : compat::GuardInterface {
  c10::DeviceType type() const override { return c10::kPrivateUse1; }

  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(device_count());
  }
  c10::Device getDevice() const override { return npu(current_device()); }
  void setDevice(c10::Device device) const override { set_current_device(index_of(device)); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < device_count()) set_current_device(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    wait_while_any_is_held(index_of(npu(device)));
    synchronize_device(index_of(npu(device)));
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_c10_stream(index_of(device));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, npu(index_of(device)));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return pool_stream(index_of(device), high_priority);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return pool_stream(index_of(device), priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return exchange_stream(stream); }
  void* getStreamNativeHandle(c10::Stream stream) const override {
    Stream& handle = runtime_stream(stream);
    retain_freed_bytes_for(handle);
    return &handle;
  }
  bool queryStream(const c10::Stream& stream) const override {
    refuse_in_capture(runtime_stream(stream), "querying");
    if (is_held(stream) || !runtime_stream(stream).query()) return false;
    if (any_fault()) runtime_stream(stream).synchronize();  // The caller may now read results.
    trace::notify(&Observer::stream_synchronized, runtime_stream(stream));
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    wait_while_held(stream);
    synchronize_visibly(runtime_stream(stream));
  }
  void waitStream(const c10::Stream& waiter, const c10::Stream& source) const override {
    c10::Event event(type());
    event.record(source);
    event.block(waiter);
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return capture_of(runtime_stream(stream)) != nullptr;
  }
  uint64_t getStreamCaptureId(const c10::Stream& stream) const override {
    return reinterpret_cast<uintptr_t>(capture_of(runtime_stream(stream)));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, runtime_stream(stream));
  }

  // An event's handle is null until it is first recorded.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag flag) const override {
    if (t_adopted != nullptr) {
      *event = std::exchange(t_adopted, nullptr);
      return;
    }
    if (*event == nullptr) {
      *event = new StreamEvent(engine().make_event(compat::is_timed(flag)));
      trace::notify(&Observer::event_created, *event);
    }
    event_of(*event).record(stream);
    trace::notify(&Observer::event_recorded, *event, runtime_stream(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    event_of(event).block(stream);
    trace::notify(&Observer::event_waited, event, runtime_stream(stream));
  }
  bool queryEvent(void* event) const override {
    if (event == nullptr) return true;
    if (!event_of(event).query()) return false;
    if (any_fault()) event_of(event).synchronize();
    trace::notify(&Observer::event_synchronized, event);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event == nullptr) return;
    event_of(event).synchronize();
    trace::notify(&Observer::event_synchronized, event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    return event_of(end).milliseconds_since(event_of(start));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    if (event != nullptr) trace::notify(&Observer::event_destroyed, event);
    delete static_cast<StreamEvent*>(event);
  }
};

}  // namespace

// c10 sets an event's handle only in a record, so Guard::record() is told to do just that.
void adopt_event(c10::Event& event, std::unique_ptr<Event> implementation, int device) {
  t_adopted = new StreamEvent(std::move(implementation));
  event.record(c10::Stream(c10::Stream::DEFAULT, npu(device)));
}

void register_guard() {
  const c10::impl::DeviceGuardImplRegistrar registrar(c10::kPrivateUse1, new Guard);
}

}  // namespace anynpu::backend
