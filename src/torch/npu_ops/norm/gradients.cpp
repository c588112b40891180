// Gradients of PyTorch's own norms.

#include <ATen/TensorOperators.h>

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/where.h>

#include <cmath>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::norm {
namespace {

void layer_norm_grad(Op& op, In grad, In input, Ints normalized_shape, In mean, In variance,
                     In weight, In bias, Out dx, Out dweight, Out dbias) {
  const Shape row(normalized_shape);
  op.check_tensor(input, kFloats);
  op.check(row.rank() > 0 && row.rank() <= input.rank() && input.shape.from(-row.rank()) == row,
           "normalized_shape must be the last axes of ", input, ", got ", row);
  op.check_tensor(grad, kFloats, {input.shape});
  const Size rows = input.shape.before(-row.rank()).numel();
  for (const Arg* moment : {&mean, &variance}) {
    op.check_tensor(*moment, kFloats);
    op.check(moment->numel() == rows, *moment, " must have an element for each of ", rows, " rows");
  }
  op.check_optional(weight, kFloats, {row});
  op.check_optional(bias, kFloats, {row});
  Op::result(dx, input.dtype, input.shape);
  Op::result(dweight, weight.present() ? weight.dtype : input.dtype, row);
  Op::result(dbias, dweight.dtype, row);
  if (op.traces()) return;

  const Tensor rstd = variance->reshape({rows, 1}).to(at::kFloat).add(1e-5).rsqrt_();
  const Tensor dy = grad->reshape({rows, row.numel()}).to(at::kFloat);
  const Tensor unit =
      input->reshape(dy.sizes()).to(at::kFloat).sub(mean->reshape({rows, 1})).mul_(rstd);
  const Tensor dunit = weight.present() ? dy.mul(weight->flatten()) : dy;
  dx = (dunit - dunit.mean(1, true) - unit * (dunit * unit).mean(1, true)) * rstd;
  dweight = dy.mul(unit).sum(0);
  dbias = dy.sum(0);
}

void renorm_grad(Op& op, In grad, In self, const at::Scalar& order, int64_t dim,
                 const at::Scalar& maxnorm, Out dx) {
  op.check_tensor(self, kFloats);
  op.check_rank(self, 2, Shape::kMaxRank);
  op.check_tensor(grad, kFloats, {self.shape});
  op.check_between("dim", dim, -self.rank(), self.rank() - 1);
  const double p = order.toDouble(), most = maxnorm.toDouble();
  op.check(p > 0 && most >= 0, "p must be positive and maxnorm at least 0, got ", p, " and ", most);
  Op::result(dx, grad.dtype, self.shape);
  if (op.traces() || self.shape.empty()) return;

  const Tensor slices = self->movedim(dim, 0), x = slices.flatten(1).to(at::kFloat),
               dy = grad->movedim(dim, 0).flatten(1).to(at::kFloat);
  const Tensor length = at::linalg_vector_norm(x, p, 1, /*keepdim=*/true);
  Tensor slope = x.abs().div_(length);  // Of the length, by the size of each element.
  if (std::isinf(p)) {
    slope.eq_(1);
    slope.div_(slope.sum(1, true));
  } else {
    slope.pow_(p - 1).masked_fill_(x.eq(0), 0);
  }
  const Tensor inverse = length.add(1e-7).reciprocal_();
  const Tensor scaled = (dy - inverse * (x * dy).sum(1, true) * slope * x.sign()) * inverse * most;
  dx = at::where(length.gt(most), scaled, dy).reshape(slices.sizes()).movedim(0, dim);
}

}  // namespace

const Operator kLayerNormGrad({
    .schema = "npu_layernorm_grad(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor "
              "mean, Tensor rstd, Tensor? weight, Tensor? bias) -> (Tensor, Tensor, Tensor)",
    .summary = "The gradients of the input, weight and bias of a layer norm whose `eps` is 1e-5. "
               "Despite its name, `rstd` is the variance, as "
               "`npu_fused_attention_layernorm_qkv_fwd` gives it.",
    .examples = "half(n, 4), half(n, 4), [4], full(n), full(n), half(4), None",
    .body = layer_norm_grad,
});

const Operator kRenormGrad({
    .schema = "npu_renorm_backward(Tensor grad, Tensor self, Scalar p, int dim, Scalar maxnorm) -> "
              "Tensor",
    .summary = "The gradient of the input of `torch.renorm`.",
    .examples = "half(n, 4), half(n, 4), 2, 0, 1.5",
    .body = renorm_grad,
});

}  // namespace anynpu::backend::norm
