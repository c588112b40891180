#include "runtime/sanitizer/sanitizer.h"

#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "python/sites.h"
#include "runtime/devices.h"
#include "runtime/hazards.h"
#include "runtime/host/work_queue.h"
#include "runtime/sanitizer/memory_use.h"
#include "torch/device/streams.h"
#include "torch/trace/accesses.h"
#include "torch/trace/pinned_memory.h"

namespace anynpu::python {
namespace {

using namespace pybind11::literals;

py::object& receiver() {
  static auto* const function = new py::object;
  return *function;
}

py::object decoded(const std::string& text) {
  return py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(text.c_str()));
}

py::list to_list(const Site* site) {
  py::list frames;
  if (site == nullptr) return frames;
  for (const StackFrame& frame : *site) {
    frames.append(py::dict("file"_a = decoded(frame.file), "line"_a = frame.line,
                           "function"_a = decoded(frame.function)));
  }
  return frames;
}

py::dict to_dict(const Finding& finding) {
  py::list evidence;
  for (const Evidence& one : finding.evidence) {
    evidence.append(py::dict("what"_a = one.what, "frames"_a = to_list(one.site),
                             "stream"_a = reinterpret_cast<uintptr_t>(one.stream)));
  }
  return py::dict("id"_a = finding.rule->id,
                  "severity"_a = finding.rule->basis == RuleBasis::kKnown ? "error" : "warning",
                  "message"_a = finding.message, "remedy"_a = finding.remedy,
                  "evidence"_a = evidence);
}

// Only a race is sure to be found where an exception can pass.
void receive(const Finding& finding) {
  if (Py_IsInitialized() == 0 || on_worker_thread()) return;
  const py::gil_scoped_acquire gil;
  const py::error_scope keep_pending_error;
  try {
    const py::object function = receiver();
    function(to_dict(finding));
  } catch (py::error_already_set& error) {
    if (finding.rule->id == hazards::kStreamRace.id) throw;
    error.discard_as_unraisable("reporting a finding");
  }
}

constexpr Listener kForHazards{.locate = &locate, .receive = &receive, .takes_rules = false};
constexpr Listener kForAll{.locate = &locate, .receive = &receive, .takes_rules = true};

py::list memory_timelines() {
  py::list timelines;
  for (int device = 0; device < kMaxDevices; ++device) {
    const auto timeline = sanitizer::MemoryUse::get().timeline(device);
    if (timeline.peak == 0) continue;
    timelines.append(py::dict("device"_a = installed_id(device), "peak_bytes"_a = timeline.peak,
                              "peak_frames"_a = to_list(timeline.peak_site),
                              "interval_seconds"_a = timeline.interval_seconds,
                              "levels"_a = timeline.levels));
  }
  return timelines;
}

void trace_launch(std::string_view name, const std::vector<at::Tensor>& reads,
                  const std::vector<at::Tensor>& writes) {
  if (!trace::active()) return;
  int device = current_device();
  for (const auto* tensors : {&reads, &writes}) {
    for (const at::Tensor& tensor : *tensors) {
      if (tensor.is_privateuseone()) device = tensor.device().index();
    }
  }
  backend::trace_launch(name, backend::current_stream(device), reads, writes);
}

}  // namespace

void bind_sanitizer(py::module_& module) {
  module.def("_set_listener", [](const py::object& function, bool takes_rules) {
    const Listener* listener = takes_rules ? &kForAll : &kForHazards;
    if (!function.is_none()) receiver() = function;
    set_listener(function.is_none() ? nullptr : listener);
  });
  module.def("_set_sanitizer_enabled", &backend::set_sanitizer_enabled);
  module.def("_unprotected_uses", [] {
    py::list findings;
    for (const Finding& finding : sanitizer::Sanitizer::get().unprotected_uses()) {
      findings.append(to_dict(finding));
    }
    return findings;
  });
  module.def("_hazards", [] {
    py::dict summaries;
    for (const Rule* rule : hazards::kAll) summaries[py::str(rule->id)] = rule->summary;
    return summaries;
  });

  module.def("_watch_memory", [](bool on) {
    trace::set_observer(trace::Slot::kMemoryUse, on ? &sanitizer::MemoryUse::get() : nullptr);
  });
  module.def("_memory_timelines", &memory_timelines);

  module.def("_is_tracing", &trace::active);
  module.def("_trace_launch", &trace_launch);
  module.def("_trace_host_read", [](std::string_view name, const at::Tensor& tensor, bool partial) {
    if (trace::active()) backend::trace_host_use(name, tensor, /*writes=*/false, partial);
  });
  module.def("_note_exposed", &backend::note_exposed);
}

}  // namespace anynpu::python
