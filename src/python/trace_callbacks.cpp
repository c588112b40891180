#include "python/bindings.h"
#include "runtime/host/work_queue.h"
#include "runtime/trace.h"

namespace anynpu::python {
namespace {

uintptr_t number_of(const void* handle) { return reinterpret_cast<uintptr_t>(handle); }

// Hands the trace to torch_npu.utils._npu_trace.
class Callbacks final : public trace::Observer {
 public:
  enum Mode : uint8_t { kStreams = 0, kKernels = 1 };

  void activate(int mode) {
    if (mode != kStreams && mode != kKernels) {
      throw py::value_error(
          concat("the trace mode must be 0 (streams) or 1 (kernels), got ", mode));
    }
    if (!fire_) fire_ = py::module_::import("torch_npu.utils._npu_trace").attr("_fire");
    modes_ |= 1 << mode;
    trace::set_observer(trace::Slot::kCallbacks, this);
  }

  void deactivate() {
    modes_ = 0;
    trace::set_observer(trace::Slot::kCallbacks, nullptr);
  }

  void operator_started(std::string_view name) override {
    fire(kKernels, "acl_start_execution", name);
  }
  void operator_finished(std::string_view name) override {
    fire(kKernels, "acl_finish_execution", name);
  }
  void allocated(const trace::Block& block, Stream& /*stream*/) override {
    fire(kStreams, "npu_memory_allocation", number_of(block.address));
  }
  void freed(const trace::Block& block, const Stream* /*current*/) override {
    fire(kStreams, "npu_memory_deallocation", number_of(block.address));
  }
  void stream_recorded(const trace::Block& block, Stream& stream) override {
    fire(kStreams, "npu_record_stream", number_of(block.address), number_of(&stream));
  }
  void stream_erased(const trace::Block& block, Stream& stream) override {
    fire(kStreams, "npu_erase_stream", number_of(block.address), number_of(&stream));
  }
  void stream_created(Stream& stream) override {
    fire(kStreams, "npu_stream_creation", number_of(&stream));
  }
  void stream_synchronized(Stream& stream) override {
    fire(kStreams, "npu_stream_synchronization", number_of(&stream));
  }
  void device_synchronized(int /*device*/) override {
    fire(kStreams, "npu_device_synchronization");
  }
  void event_created(const void* event) override {
    fire(kStreams, "npu_event_creation", number_of(event));
  }
  void event_recorded(const void* event, Stream& stream) override {
    fire(kStreams, "npu_event_record", number_of(event), number_of(&stream));
  }
  void event_waited(const void* event, Stream& stream) override {
    fire(kStreams, "npu_event_wait", number_of(event), number_of(&stream));
  }
  void event_synchronized(const void* event) override {
    fire(kStreams, "npu_event_synchronization", number_of(event));
  }
  void event_destroyed(const void* event) override {
    fire(kStreams, "npu_event_deletion", number_of(event));
  }

 private:
  // Callbacks do not hear of what callbacks do, or they would call themselves without end.
  template <class... Arguments>
  void fire(Mode mode, const char* kind, Arguments... arguments) {
    thread_local bool t_firing = false;
    if ((modes_ & (1 << mode)) == 0 || t_firing || Py_IsInitialized() == 0 || on_worker_thread()) {
      return;
    }
    const py::gil_scoped_acquire gil;
    const py::error_scope keep_pending_error;
    t_firing = true;
    try {
      fire_(kind, arguments...);
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(kind);
    }
    t_firing = false;
  }

  py::object fire_;
  std::atomic<int> modes_{0};
};

}  // namespace

void bind_trace_callbacks(py::module_& module) {
  static auto* const callbacks = new Callbacks;
  module.def("_activate_npu_trace", [](int mode) { callbacks->activate(mode); });
  module.def("_deactivate_npu_trace", [] { callbacks->deactivate(); });
}

}  // namespace anynpu::python
