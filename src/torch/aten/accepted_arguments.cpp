// Arguments that Ascend's kernels take and PyTorch's refuse.

#include <ATen/autocast_mode.h>
#include <ATen/ops/add.h>

#include "runtime/devices.h"
#include "torch/aten/host_kernels.h"
#include "torch/aten/wrappers.h"
#include "torch/forward/operator_rules.h"
#include "torch/forward/values.h"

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

// Input, state and weights may differ in their floating dtypes. The results have the input's.
void with_mixed_floats(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  const std::span<c10::IValue> arguments = std::span(stack).last(op.schema().arguments().size());
  const c10::ScalarType given = arguments.front().toTensor().scalar_type();
  DTypeSet dtypes = 0;
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& one) {
      if (one.is_floating_point()) dtypes |= dtype_bit(one.scalar_type());
    });
  }
  if (dtypes == dtype_bit(given) || !c10::isFloatingType(given) ||
      (dtypes & dtype_bit(at::kDouble)) != 0 ||
      at::autocast::is_autocast_enabled(c10::kPrivateUse1)) {
    return call();
  }
  const auto cast_all = [](std::span<c10::IValue> values, c10::ScalarType dtype) {
    for (c10::IValue& value : values) {
      map_tensors(value, [dtype](const at::Tensor& one) {
        return one.is_floating_point() ? one.to(dtype) : one;
      });
    }
  };
  cast_all(arguments, at::kFloat);
  call();
  cast_all(results_on(op, stack), given);
}

// PyTorch has this for the CPU only, and not in 16 bits.
at::Tensor add_relu(const at::Tensor& self, const at::Tensor& other, const at::Scalar& alpha) {
  return self.add(other, alpha).relu_();
}
at::Tensor& add_relu_out(const at::Tensor& self, const at::Tensor& other, const at::Scalar& alpha,
                         at::Tensor& out) {
  return at::add_out(out, self, other, alpha).relu_();
}
at::Tensor& add_relu_in_place(at::Tensor& self, const at::Tensor& other, const at::Scalar& alpha) {
  return self.add_(other, alpha).relu_();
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
  for (const c10::DispatchKey key :
       {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    wrap_stock_kernels(aten, {"lstm.input", "lstm.data", "gru.input"}, key,
                       c10::DispatchKey::CompositeImplicitAutograd, &with_mixed_floats);
  }
  register_on_npu(aten, "_add_relu.Tensor", &add_relu);
  register_on_npu(aten, "_add_relu.out", &add_relu_out);
  register_on_npu(aten, "_add_relu_.Tensor", &add_relu_in_place);
}

}  // namespace anynpu::backend
