#include <torch/csrc/autograd/profiler_kineto.h>

#include "python/bindings.h"
#include "torch/measure/timeline.h"
#include "torch/npu_ops/core/flops.h"

namespace anynpu::python {

void bind_measurements(py::module_& m) {
  m.def("_start_timeline", &backend::start_timeline);
  m.def("_stop_timeline", [] {
    py::list spans;
    for (const backend::Span& span : backend::stop_timeline()) {
      spans.append(py::make_tuple(span.device, span.stream, span.start_ns, span.end_ns));
    }
    return spans;
  });
  m.def("_join_profiler", &torch::autograd::profiler::enableProfilerInChildThread);
  m.def("_leave_profiler", &torch::autograd::profiler::disableProfilerInChildThread);

  m.def("_start_counting_flops", &backend::start_counting_flops);
  m.def("_stop_counting_flops", &backend::stop_counting_flops);
  m.def("_pause_counting_flops", &backend::pause_counting_flops);
  m.def("_counted_flops", &backend::counted_flops);

  m.def("_get_silent_check_version", [] { return 2; });
}

}  // namespace anynpu::python
