// Arguments that Ascend's kernels take and PyTorch's refuse.

#include <ATen/autocast_mode.h>
#include <ATen/ops/add.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>
#include <numeric>

#include "runtime/devices.h"
#include "torch/aten/host_kernels.h"
#include "torch/aten/wrappers.h"
#include "torch/forward/results.h"
#include "torch/forward/values.h"
#include "torch/maybe_tensor.h"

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

// CUDA's layer_norm refuses float32 parameters for 16-bit input, and the CPU's sums their gradients
// in 16 bits.
void with_float_parameters(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           StockCall call) {
  const auto is_float = [&](std::string_view name) {
    const c10::IValue& value = *find_argument(op, stack, name);
    return value.isTensor() && value.toTensor().defined() &&
           value.toTensor().scalar_type() == at::kFloat;
  };
  const c10::ScalarType given = find_argument(op, stack, "input")->toTensor().scalar_type();
  if (!c10::isReducedFloatingType(given) || !(is_float("weight") || is_float("bias")))
    return call();
  for (const std::string_view name : {"input", "grad_out"}) {
    if (c10::IValue* value = find_argument(op, stack, name))
      *value = value->toTensor().to(at::kFloat);
  }
  call();
  c10::IValue& first = results_on(op, stack).front();
  if (first.isTensor() && first.toTensor().defined()) first = first.toTensor().to(given);
}

// A CPU tensor takes indices that are on the device.
void with_cpu_target(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  const std::span<c10::IValue> given = std::span(stack).last(op.schema().arguments().size());
  if (!given[0].toTensor().is_cpu() || !given[2].toTensor().is_cpu()) return call();
  map_tensors(given[1],
              [](const at::Tensor& index) { return index.defined() ? index.cpu() : index; });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

// With a p of 0, a slice's norm is the count of its elements that are not zero.
void renorm_by_count(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  const std::span<c10::IValue> given = std::span(stack).last(op.schema().arguments().size());
  const at::Tensor self = given[0].toTensor();
  const c10::Scalar most = given[3].toScalar();
  if (!given[1].toScalar().equal(0) || self.dim() < 2 || !self.is_floating_point() ||
      most.toDouble() < 0) {
    return call();
  }
  const OwnOperatorScope scope;
  at::DimVector others(self.dim());
  std::iota(others.begin(), others.end(), 0);
  others.erase(others.begin() + c10::maybe_wrap_dim(given[2].toInt(), self.dim()));
  const at::Tensor counts = self.ne(0).sum(others, /*keepdim=*/true, at::kFloat);
  at::Tensor result =
      self.mul(counts.reciprocal().mul_(most).where(counts.gt(most), 1)).to(self.options());
  if (op.schema().is_mutable()) {
    at::Tensor target =
        (op.schema().name().ends_with('_') ? given.front() : given.back()).toTensor();
    result = write_out("renorm", target, result);
  }
  torch::jit::drop(stack, given.size());
  stack.emplace_back(std::move(result));
}

// CUDA's kernel takes the root of a sum of powers, which is not the norm for these orders.
void renorm_rows_by_any_norm(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                             StockCall call) {
  const std::span<c10::IValue> given = std::span(stack).last(op.schema().arguments().size());
  at::Tensor table = given[0].toTensor();
  const double most = given[2].toDouble(), order = given[3].toDouble();
  if ((order != 0 && !std::isinf(order)) || table.dim() != 2) return call();
  const OwnSteps steps;
  const at::Tensor ids = given[1].toTensor().flatten(), rows = table.index_select(0, ids);
  const at::Tensor norms = at::linalg_vector_norm(rows, order, 1, /*keepdim=*/true);
  const at::Tensor factors = norms.add(1e-7).reciprocal_().mul_(most).where(norms.gt(most), 1);
  table.index_copy_(0, ids.to(at::kLong), rows.mul(factors));
  torch::jit::drop(stack, given.size());
  stack.emplace_back(std::move(table));
}

at::Tensor nnpack_convolution(const at::Tensor& input, const at::Tensor& weight,
                              const MaybeTensor& bias, c10::IntArrayRef padding,
                              c10::IntArrayRef stride) {
  return at::convolution(input, weight, bias, stride, padding, /*dilation=*/{1, 1},
                         /*transposed=*/false, /*output_padding=*/{0, 0}, /*groups=*/1);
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
    wrap_stock_kernels(aten, {"lstm.input", "lstm.data", "lstm_cell", "gru.input"}, key,
                       c10::DispatchKey::CompositeImplicitAutograd, &with_mixed_floats);
  }
  wrap_forwarders(aten, {"native_layer_norm_backward"}, &with_float_parameters);
  if (engine_kind() == EngineKind::kCuda) {
    wrap_forwarders(aten, {"native_layer_norm"}, &with_float_parameters);
    wrap_forwarders(aten, {"embedding_renorm_"}, &renorm_rows_by_any_norm);
  }
  wrap_forwarders(aten, {"_index_put_impl_"}, &with_cpu_target);
  wrap_forwarders(aten, {"renorm", "renorm_", "renorm.out"}, &renorm_by_count);
  register_on_npu(aten, "_nnpack_spatial_convolution", &nnpack_convolution);
  register_on_npu(aten, "_add_relu.Tensor", &add_relu);
  register_on_npu(aten, "_add_relu.out", &add_relu_out);
  register_on_npu(aten, "_add_relu_.Tensor", &add_relu_in_place);
}

}  // namespace anynpu::backend
