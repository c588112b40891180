#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/Generator.h>

#include <bit>

#include "python/bindings.h"
#include "runtime/devices.h"
#include "runtime/engine_choice.h"
#include "runtime/error.h"
#include "runtime/exit.h"
#include "runtime/faults.h"
#include "runtime/rule_table.h"
#include "torch/backend.h"
#include "torch/device/generator.h"
#include "torch/device/options.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/graph/events.h"

namespace anynpu::python {
namespace {

using namespace pybind11::literals;

c10::Device checked(int64_t device) {
  check_device(device);
  return backend::npu(static_cast<int>(device));
}

c10::impl::VirtualGuardImpl guard() { return {c10::kPrivateUse1}; }

// Streams cross as the three numbers that torch.Stream is made from.
auto numbers_of(c10::Stream stream) {
  return std::tuple(stream.id(), int{stream.device_index()},
                    static_cast<int>(stream.device_type()));
}

c10::Stream stream_of(c10::StreamId id, int64_t device) {
  return c10::Stream(c10::Stream::UNSAFE, checked(device), id);
}

// Whoever has the handle may launch work with bare pointers.
uintptr_t handle_of(Stream& stream) {
  backend::retain_freed_bytes_for(stream);
  return reinterpret_cast<uintptr_t>(&stream);
}

void bind_setup(py::module_& m) {
  m.def("_activate", [](py::object warn, py::object stack) {
    install_hooks(std::move(warn), std::move(stack));
    backend::activate();
  });
  m.def(
      "_npu_init",
      [] {
        engine();
        at::globalContext().lazyInitDevice(c10::kPrivateUse1);
      },
      WithoutGil());
  m.def("_finish_work_at_exit", &finish_work_at_exit);
  m.def("_fail_at_exit", [](const std::string& message) {
    post_fault(new_launch(new_source()), Error(ErrorDomain::kPta, ErrorCode::kInternal, message));
  });
  m.def("_finish_work", &finish_work, WithoutGil());
  m.def("_npu_isInBadFork", &is_forked_child);
  m.def("_engine_name", [] { return engine_kind() == EngineKind::kHost ? "host" : "cuda"; });
  m.def("_engine_reason", &engine_reason);

  py::class_<Chip>(m, "_Chip")
      .def_readonly("name", &Chip::name)
      .def_property_readonly("family", [](const Chip& chip) { return family_names(chip.family); })
      .def_readonly("soc_version", &Chip::soc_version)
      .def_readonly("memory_bytes", &Chip::memory_bytes)
      .def_readonly("cube_cores", &Chip::cube_cores)
      .def_readonly("vector_cores", &Chip::vector_cores)
      .def_readonly("l2_cache_bytes", &Chip::l2_cache_bytes)
      .def_property_readonly("supports_bfloat16", &Chip::supports_bfloat16)
      .def_property_readonly("has_inf_nan", &Chip::has_inf_nan);
  m.def("_chip", [] { return settings().chip; });

  m.def("_chip_rules", [] {
    py::list table;
    for (const Rule* rule : rules::kAll) {
      table.append(py::dict("id"_a = rule->id, "chips"_a = family_names(rule->chips),
                            "enforced"_a = rule->basis == RuleBasis::kKnown,
                            "summary"_a = rule->summary, "remedy"_a = rule->remedy));
    }
    return table;
  });

  m.def("_npu_setOption", [](const std::map<std::string, std::string>& options) {
    for (const auto& [key, value] : options) backend::set_option(key, value);
  });
  m.def("_jit_compile_is_on", &backend::jit_compile_is_on);
  m.def("_compatible_impl_is_asked", &backend::compatible_impl_is_asked);
  m.def("_npu_getOption", [](const std::string& key) -> py::object {
    const std::optional<std::string> value = backend::option(key);
    return value ? py::object(py::bytes(*value)) : py::none();
  });
}

void bind_devices(py::module_& m) {
  m.def("_npu_getDeviceCount", &device_count);
  m.def("_npu_getDevice", &current_device);
  m.def("_npu_setDevice", [](int64_t device) { guard().setDevice(checked(device)); });
  m.def("_npu_hasPrimaryContext", [](int64_t /*device*/) { return is_initialized(); });
  m.def("_installed_id", [](int64_t device) { return installed_id(checked(device).index()); });
  m.def("_physical_device",
        [](int64_t device) { return physical_device(checked(device).index()); });
  m.def(
      "_synchronize", [](int64_t device) { guard().synchronizeDevice(checked(device).index()); },
      WithoutGil());
  m.def("_default_generator", [](int64_t device) {
    const at::Generator& generator = backend::default_generator(checked(device).index());
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(generator));
  });
}

void bind_streams(py::module_& m) {
  m.def("_npu_getCurrentStream",
        [](int64_t device) { return numbers_of(guard().getStream(checked(device))); });
  m.def("_npu_getDefaultStream",
        [](int64_t device) { return numbers_of(guard().getDefaultStream(checked(device))); });
  m.def(
      "_npu_setStream",
      [](c10::StreamId id, int64_t device, int /*device_type*/) {
        guard().setDevice(checked(device));
        guard().exchangeStream(stream_of(id, device));
      },
      "stream_id"_a, "device_index"_a, "device_type"_a);
  for (const char* name : {"_npu_getCurrentRawStream", "_npu_getCurrentRawStreamNoWait"}) {
    m.def(name, [](int64_t device) {
      return handle_of(backend::current_stream(checked(device).index()));
    });
  }
  m.def("_stream_handle", [](c10::StreamId id, int64_t device) {
    return handle_of(backend::runtime_stream(stream_of(id, device)));
  });
  m.def("_external_stream", [](uintptr_t handle) {
    return numbers_of(backend::external_stream(std::bit_cast<const void*>(handle)));
  });
  m.def(
      "_sleep",
      [](int64_t nanoseconds) {
        backend::current_stream(current_device()).sleep(std::chrono::nanoseconds(nanoseconds));
      },
      WithoutGil());
  m.def("_elapsed_time", [](uintptr_t start, uintptr_t end) {
    using backend::StreamEvent;
    return std::bit_cast<StreamEvent*>(end)->milliseconds_since(
        *std::bit_cast<StreamEvent*>(start));
  });
  m.def("_get_sync_debug_mode", [] { return static_cast<int>(backend::sync_debug_mode()); });
  m.def("_set_sync_debug_mode", [](uint8_t mode) {
    backend::set_sync_debug_mode(static_cast<backend::SyncDebugMode>(mode));
  });
}

}  // namespace
}  // namespace anynpu::python

PYBIND11_MODULE(_C, module) {
  anynpu::python::bind_setup(module);
  anynpu::python::bind_devices(module);
  anynpu::python::bind_measurements(module);
  anynpu::python::bind_operators(module);
  anynpu::python::bind_results(module);
  anynpu::python::bind_compile(module);
  anynpu::python::bind_streams(module);
  anynpu::python::bind_memory(module);
  anynpu::python::bind_distributed(module);
  anynpu::python::bind_sharing(module);
  anynpu::python::bind_graphs(module);
  anynpu::python::bind_limits(module);
  anynpu::python::bind_sanitizer(module);
  anynpu::python::bind_trace_callbacks(module);
}
