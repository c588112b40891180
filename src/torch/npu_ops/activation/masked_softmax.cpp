#include "runtime/rule_table.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::activation {
namespace {

// What hides scores: the mask, or in its place the strict upper triangle.
Tensor hidden_scores(const Op& op, In scores, In mask, bool fixed_triu_mask) {
  op.check_tensor(scores, kFloats);
  op.check_rank(scores, 2, 8);
  op.check_tensor(mask, {kBool});
  op.check(mask.shape.broadcasts_to(scores.shape), "mask must broadcast to shape ", scores.shape,
           ", got ", mask.shape);
  const Shape plane = scores.shape.from(-2);
  for (const Size size : plane.sizes()) {
    // A warning is not worth a guard.
    op.limit(rules::kMaskedSoftmaxShape,
             size.symbolic() || (size > 0 && size % 32 == 0 && size <= 4096), scores.name,
             " has shape ", scores.shape);
  }
  op.limit(rules::kMaskedSoftmaxShape, !fixed_triu_mask, "fixed_triu_mask is set");
  return fixed_triu_mask ? mask->new_empty_symint(op.sym(plane)).fill_(true).triu(1) : *mask;
}

void masked_softmax(Op& op, In x, In mask, const at::Scalar& scale, bool fixed_triu_mask, Out y) {
  constexpr double kHiddenScore = -10000;
  const Tensor hidden = hidden_scores(op, x, mask, fixed_triu_mask);
  y = x->to(at::kFloat).mul(scale).masked_fill_(hidden, kHiddenScore).softmax(-1).to(x->dtype());
}

void masked_softmax_grad(Op& op, In y_grad, In y, In mask, const at::Scalar& scale,
                         bool fixed_triu_mask, Out dx) {
  const Tensor hidden = hidden_scores(op, y, mask, fixed_triu_mask);
  op.check_tensor(y_grad, {y.dtype}, {y.shape});
  const Tensor weighted = y_grad->to(at::kFloat).mul(*y);
  dx = weighted.sub(weighted.sum(-1, true).mul(*y))
           .mul(scale)
           .masked_fill_(hidden, 0)
           .to(y->dtype());
}

}  // namespace

const Operator kMaskedSoftmax({
    .schema = "npu_scaled_masked_softmax(Tensor x, Tensor mask, Scalar scale=1, bool "
              "fixed_triu_mask=False) -> Tensor",
    .summary = "`softmax(x * scale)`. True in `mask` hides a score, which becomes -10000.",
    .examples = "half(n, 32, 32), half(32, 32) > 0",
    .body = masked_softmax,
    .form = Form::kComposite,
    .base_formats = k950,
});

const Operator kMaskedSoftmaxGrad({
    .schema = "npu_scaled_masked_softmax_backward(Tensor y_grad, Tensor y, Tensor mask, Scalar "
              "scale, bool fixed_triu_mask) -> Tensor",
    .summary = "The gradient of `x`.",
    .examples = "half(n, 32, 32), half(n, 32, 32), half(32, 32) > 0, 2.0, False",
    .body = masked_softmax_grad,
    .form = Form::kComposite,
    .base_formats = k950,
});

}  // namespace anynpu::backend::activation
