#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::norm {
namespace {

Tensor dense_float(const Tensor& tensor) { return tensor.to(at::kFloat).contiguous(); }

// Returns the shape of the statistics.
Shape check_sum(const Op& op, In x1, In x2, In gamma) {
  op.check_tensor(x1, kFloats);
  op.check_tensor(x2, kFloats, {x1.shape});
  op.check_tensor(gamma, kFloats);
  const int kept = x1.rank() - gamma.rank();
  op.check(
      gamma.rank() > 0 && !gamma.shape.empty() && kept >= 0 && x1.shape.from(kept) == gamma.shape,
      "gamma must match the last axes of x1 and not be empty, got ", gamma, " and ", x1);
  return x1.shape.before(kept) + Shape{1};
}

DType sum_dtype(In x1, In x2) { return x1.dtype == x2.dtype ? x1.dtype : kFloat32; }

void add_layer_norm(Op& op, In x1, In x2, In gamma, In beta, double epsilon, Out y, Out mean,
                    Out rstd, Out sum) {
  const Shape statistics = check_sum(op, x1, x2, gamma);
  op.check_tensor(beta, kFloats, {gamma.shape});
  for (Output* each : {&y, &sum}) Op::result(*each, sum_dtype(x1, x2), x1.shape);
  for (Output* each : {&mean, &rstd}) Op::result(*each, kFloat32, statistics);
  if (op.traces()) return;

  sum = x1->to(at::kFloat).add(*x2).contiguous();
  std::tie(y, mean, rstd) =
      at::native_layer_norm(*sum, gamma->sizes(), dense_float(*gamma), dense_float(*beta), epsilon);
}

void add_layer_norm_grad(Op& op, In dy, In x1, In x2, In rstd, In mean, In gamma, In dsum, Out dx1,
                         Out dx2, Out dgamma, Out dbeta) {
  const Shape statistics = check_sum(op, x1, x2, gamma);
  op.check_optional(dy, kFloats, {x1.shape});
  op.check_optional(dsum, kFloats, {x1.shape});
  op.check_tensor(rstd, {kFloat32}, {statistics});
  op.check_tensor(mean, {kFloat32}, {statistics});
  for (Output* each : {&dx1, &dx2}) Op::result(*each, sum_dtype(x1, x2), x1.shape);
  for (Output* each : {&dgamma, &dbeta}) Op::result(*each, kFloat32, gamma.shape);
  if (op.traces()) return;

  const Tensor sum = x1->to(at::kFloat).add(*x2).contiguous();
  const Tensor weight = dense_float(*gamma);  // Also in place of beta, whose values do not matter.
  std::tie(dx1, dgamma, dbeta) = at::native_layer_norm_backward(
      dy.present() ? dense_float(*dy) : at::zeros_like(sum), sum, gamma->sizes(),
      mean->contiguous(), rstd->contiguous(), weight, weight, {true, true, true});
  dx2 = dsum.present() ? dx1->add_(*dsum) : *dx1;
}

void layer_norm_eval(Op& op, In input, Ints axes, In weight, In bias, double epsilon, Out y) {
  op.check_tensor(input, kFloats);
  const c10::IntArrayRef sizes(axes.data(), axes.size());
  const int64_t kept = input.rank() - std::ssize(axes);
  const auto is_same = [](int64_t given, Size size) { return size == given; };
  op.check(!axes.empty() && kept >= 0 &&
               std::equal(axes.begin(), axes.end(), input.shape.sizes().begin() + kept, is_same),
           "normalized_shape must be the last axes of input, got ", sizes, " and ", input);
  for (const Arg* each : {&weight, &bias})
    op.check_optional(*each, kFloats, {input.shape.from(kept)});
  Op::result(y, input.dtype, input.shape);
  if (op.traces()) return;

  const auto if_given = [](In tensor) {
    return tensor.present() ? dense_float(*tensor) : Tensor();
  };
  y = std::get<0>(
      at::native_layer_norm(dense_float(*input), sizes, if_given(weight), if_given(bias), epsilon));
}

}  // namespace

const Operator kAddLayerNormGrad({
    .schema = "npu_add_layer_norm_backward(Tensor? dy_opt, Tensor x1, Tensor x2, Tensor rstd, "
              "Tensor mean, Tensor gamma, Tensor? dsum_opt) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary = "The gradients of `x1`, `x2`, `gamma` and `beta`. The last two are float32.",
    .examples = "half(n, 32), half(n, 32), half(n, 32), full(n, 1), full(n, 1), half(32), None",
    .body = add_layer_norm_grad,
    .sharding = {"rows", 2},
    .base_formats = k950,
});

const Operator kAddLayerNorm({
    .schema = "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float "
              "epsilon=1e-05, bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary = "The layer norm of `x1 + x2`, its `mean` and `rstd`, and the sum; in float32 if the "
               "two differ in dtype.",
    .examples = "half(n, 32), half(n, 32), half(32), half(32)",
    .body = add_layer_norm,
    .hints = "additional_output",
    .gradient = {.inputs = "x1 x2 gamma beta",
                 .results = "0 3",
                 .saves = "x1 x2 gamma 1 2",
                 .formula =
                     [](const Saved& s) {
                       return kAddLayerNormGrad({s.grad(0), s["x1"], s["x2"], s.result(2),
                                                 s.result(1), s["gamma"], s.grad(1)});
                     }},
    .sharding = {"rows"},
    .base_formats = k950,
});

const Operator kLayerNormEval({
    .schema = "npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None, "
              "Tensor? bias=None, float eps=1e-05) -> Tensor",
    .summary = "As PyTorch's `layer_norm`.",
    .examples = "half(n, 32), [32], half(32), half(32)",
    .body = layer_norm_eval,
    .deprecated = "torch.nn.functional.layer_norm",
});

}  // namespace anynpu::backend::norm
