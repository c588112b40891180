// What fake tensors, the compiler and torch.npu must know of the results that differ on Ascend.

#include "torch/forward/results.h"

#include <torch/csrc/utils/pybind.h>

#include <algorithm>

#include "python/bindings.h"
#include "runtime/devices.h"
#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "torch/aten/wrappers.h"
#include "torch/device/options.h"
#include "torch/forward/gaps.h"
#include "torch/forward/saturation.h"

namespace anynpu::python {

void bind_results(py::module_& m) {
  m.def("_rule_applies", [](std::string_view id) {
    const auto found = std::ranges::find(rules::kAll, id, &Rule::id);
    TORCH_CHECK(found != std::end(rules::kAll), "There is no chip rule ", id);
    return applies(**found);
  });
  m.def("_gives_contiguous", [](const std::string& name, const std::string& overload) {
    const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
    return op && backend::gives_contiguous(*op);
  });
  m.def("_in_pytorch_results", &backend::PyTorchResults::active);
  m.def("_with_pytorch_results", [](const py::function& call) {
    const backend::PyTorchResults scope;
    return call();
  });
  m.def("_engine_lacks", [](std::string_view op, at::ScalarType dtype) {
    return (backend::OperatorGap(op).dtypes() & backend::dtype_bit(dtype)) != 0;
  });
  m.def("_gelu_is_tanh", &backend::gelu_is_tanh);
  m.def("_pooling_indices_dtype", &backend::pooling_indices_dtype);
  m.def("_saturates", &backend::saturates);
  m.def("_has_overflowed", [] { return backend::has_overflowed(current_device()); }, WithoutGil());
  m.def("_clear_overflow", [] { backend::clear_overflow(current_device()); }, WithoutGil());
}

}  // namespace anynpu::python
