// Softmaxes of attention scores that the program has computed itself.

#include <ATen/ops/_softmax_backward_data.h>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::activation {
namespace {

void softmax_in_place(Op& op, In self, Out y) {
  op.check_tensor(self, kFloats);
  y = *self;
  if (!op.traces()) self->copy_(self->softmax(-1));
}

void softmax_grad_in_place(Op& op, In self, In grad, In values, Out y) {
  op.check_tensor(self, kFloats);
  op.check_rank(self, 2, 8);
  op.check_rank(values, 2, self.rank());
  const Size size = values.shape[-1];
  op.check_tensor(grad, {self.dtype}, {self.shape.with_size(-1, size)});
  op.check_tensor(values, {self.dtype}, {values.shape.with_size(-2, self.shape[-1])});
  op.check(values.shape.before(-2).broadcasts_to(self.shape.before(-2)),
           "the first axes of values must broadcast to those of self, got ", values, " and ", self);
  y = *self;
  if (op.traces()) return;

  const Tensor weight_grad = grad->to(at::kFloat).matmul(values->to(at::kFloat).mT());
  self->copy_(at::_softmax_backward_data(weight_grad, self->to(at::kFloat), -1, at::kFloat));
}

void softmax_with_position_bias(Op& op, In x, In mask, In bias, Out y) {
  op.check_tensor(x, kFloats);
  op.check_rank(x, 4, 5);
  for (const Arg* each : {&mask, &bias}) {
    op.check_optional(*each, {x.dtype});
    op.check(each->shape.broadcasts_to(x.shape), each->name, " must broadcast to shape ", x.shape,
             ", got ", each->shape);
  }
  Op::result(y, x.dtype, x.shape);
  if (op.traces()) return;

  const Tensor scores = x->to(at::kFloat, false, /*copy=*/true);
  if (mask.present()) scores.add_(*mask);
  y = scores.add_(*bias).softmax(-1);
}

}  // namespace

const Operator kSoftmaxInPlace({
    .schema = "npu_attn_softmax_(Tensor(a!) self) -> Tensor(a!)",
    .summary = "The softmax of the last axis, in place.",
    .examples = "half(n, 3, 8)",
    .body = softmax_in_place,
    .base_formats = kAllFamilies,
});

const Operator kSoftmaxGradInPlace({
    .schema = "npu_attn_softmax_backward_(Tensor(a!) self, Tensor grad_output, Tensor values) -> "
              "Tensor(a!)",
    .summary = "Replaces the weights in `self` by the gradient of their scores, from that of "
               "`self @ values`.",
    .examples = "half(n, 3, 8), half(n, 3, 4), half(n, 8, 4)",
    .body = softmax_grad_in_place,
    .base_formats = kAllFamilies,
});

const Operator kSoftmaxWithPositionBias({
    .schema = "npu_masked_softmax_with_rel_pos_bias(Tensor x, Tensor? atten_mask, Tensor "
              "relative_pos_bias, float scale_value=1.0, int inner_precision_mode=0) -> Tensor",
    .summary = "`softmax(x + atten_mask + relative_pos_bias)`, for Swin's windows.",
    .examples = "half(n, 2, 3, 4, 4), half(1, 2, 1, 4, 4), half(1, 1, 3, 4, 4)",
    .body = softmax_with_position_bias,
    .unsupported = "scale_value",
    .hints = "inner_precision_mode",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::activation
