// Arguments that Ascend's kernels take and PyTorch's refuse.

#include "runtime/devices.h"
#include "torch/aten/wrappers.h"

namespace anynpu::backend {
namespace {

void with_long_indices(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  for (const std::string_view name : {"target", "indices", "index"}) {
    c10::IValue* value = find_argument(op, stack, name);
    if (value != nullptr && value->toTensor().scalar_type() == at::kInt) {
      *value = value->toTensor().to(at::kLong);
    }
  }
  call();
}

// Only CUDA's kernels widen as they go, and only float16.
bool engine_widens(c10::ScalarType dtype) {
  return engine_kind() == EngineKind::kCuda && dtype == at::kHalf;
}

void softmax_to_float(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  c10::IValue& widens = *find_argument(op, stack, "half_to_float");
  c10::IValue& self = *find_argument(op, stack, "self");
  if (widens.toBool() && c10::isReducedFloatingType(self.toTensor().scalar_type()) &&
      !engine_widens(self.toTensor().scalar_type())) {
    self = self.toTensor().to(at::kFloat);
    widens = false;
  }
  call();
}

void softmax_gradient_to_half(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                              StockCall call) {
  c10::IValue& input_dtype = *find_argument(op, stack, "input_dtype");
  const c10::ScalarType wanted = input_dtype.toScalarType();
  if (!c10::isReducedFloatingType(wanted) || engine_widens(wanted) ||
      find_argument(op, stack, "grad_output")->toTensor().scalar_type() != at::kFloat) {
    return call();
  }
  input_dtype = at::kFloat;
  call();
  stack.back() = stack.back().toTensor().to(wanted);
}

}  // namespace

void register_accepted_arguments(torch::Library& aten) {
  wrap_forwarders(
      aten,
      {"nll_loss_forward", "nll_loss_forward.output", "nll_loss_backward",
       "nll_loss_backward.grad_input", "nll_loss2d_forward", "nll_loss2d_forward.output",
       "nll_loss2d_backward", "nll_loss2d_backward.grad_input", "multilabel_margin_loss_forward",
       "multilabel_margin_loss_forward.output", "multilabel_margin_loss_backward", "max_unpool2d",
       "max_unpool2d.out", "max_unpool3d", "max_unpool3d.out", "put_"},
      &with_long_indices);
  wrap_forwarders(aten, {"_softmax", "_softmax.out", "_log_softmax", "_log_softmax.out"},
                  &softmax_to_float);
  wrap_forwarders(aten, {"_softmax_backward_data", "_log_softmax_backward_data"},
                  &softmax_gradient_to_half);
}

}  // namespace anynpu::backend
