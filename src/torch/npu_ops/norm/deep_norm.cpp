// DeepNorm: the layer norm of a scaled residual and a sublayer's result.

#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::norm {
namespace {

// Returns the shape of the statistics.
Shape check_residual(const Op& op, In x, In gx, In gamma) {
  op.check_tensor(x, kFloats);
  op.check_tensor(gx, {x.dtype}, {x.shape});
  op.check_tensor(gamma, kFloats);
  const int kept = x.rank() - gamma.rank();
  op.check(
      gamma.rank() > 0 && !gamma.shape.empty() && kept >= 0 && x.shape.from(kept) == gamma.shape,
      "gamma must match the last axes of x and not be empty, got ", gamma, " and ", x);
  Shape statistics = x.shape;
  for (int axis = kept; axis < x.rank(); ++axis) statistics = statistics.with_size(axis, 1);
  return statistics;
}

Tensor residual_sum(In x, In gx, double alpha) {
  return gx->to(at::kFloat).add(*x, alpha).contiguous();
}

void deep_norm(Op& op, In x, In gx, In beta, In gamma, double alpha, double epsilon, Out mean,
               Out rstd, Out y) {
  const Shape statistics = check_residual(op, x, gx, gamma);
  op.check_tensor(beta, kFloats, {gamma.shape});
  for (Output* each : {&mean, &rstd}) Op::result(*each, kFloat32, statistics);
  Op::result(y, x.dtype, x.shape);
  if (op.traces()) return;

  std::tie(y, mean, rstd) =
      at::native_layer_norm(residual_sum(x, gx, alpha), gamma->sizes(), gamma->to(at::kFloat),
                            beta->to(at::kFloat), epsilon);
}

void deep_norm_grad(Op& op, In dy, In x, In gx, In gamma, In mean, In rstd, double alpha, Out dx,
                    Out dgx, Out dbeta, Out dgamma) {
  const Shape statistics = check_residual(op, x, gx, gamma);
  op.check_tensor(dy, {x.dtype}, {x.shape});
  for (const Arg* each : {&mean, &rstd}) op.check_tensor(*each, {kFloat32}, {statistics});
  for (Output* each : {&dx, &dgx}) Op::result(*each, x.dtype, x.shape);
  for (Output* each : {&dbeta, &dgamma}) Op::result(*each, kFloat32, gamma.shape);
  if (op.traces()) return;

  const Tensor weight = gamma->to(at::kFloat).contiguous();  // The values of beta do not matter.
  std::tie(dgx, dgamma, dbeta) = at::native_layer_norm_backward(
      dy->to(at::kFloat).contiguous(), residual_sum(x, gx, alpha), gamma->sizes(),
      mean->contiguous(), rstd->contiguous(), weight, weight, {true, true, true});
  dx = dgx->mul(alpha);
}

}  // namespace

const Operator kDeepNormGrad({
    .schema = "npu_deep_norm_backward(Tensor dy, Tensor x, Tensor gx, Tensor gamma, Tensor mean, "
              "Tensor rstd, float alpha=0.3) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary = "The gradients of `x`, `gx`, `beta` and `gamma`. The last two are float32.",
    .examples = "half(n, 32), half(n, 32), half(n, 32), half(32), full(n, 1), full(n, 1)",
    .body = deep_norm_grad,
});

const Operator kDeepNorm({
    .schema =
        "npu_deep_norm(Tensor x, Tensor gx, Tensor beta, Tensor gamma, float alpha=0.3, float "
        "epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    .summary = "The float32 `mean` and `rstd` of `alpha * x + gx`, and then its layer norm.",
    .examples = "half(n, 32), half(n, 32), half(32), half(32)",
    .body = deep_norm,
    .gradient = {.inputs = "x gx beta gamma",
                 .results = "2",
                 .saves = "x gx gamma 0 1",
                 .formula =
                     [](const Saved& s) {
                       return kDeepNormGrad({s.grad(), s["x"], s["gx"], s["gamma"], s.result(0),
                                             s.result(1), s["alpha"]});
                     }},
});

}  // namespace anynpu::backend::norm
