// Cross entropies whose labels are probabilities.

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::loss {
namespace {

void check_soft_labels(const Op& op, In logits, In labels) {
  op.check_tensor(logits, kFloats);
  op.check_rank(logits, 2);
  op.check_tensor(labels, kFloats, {logits.shape});
}

void soft_entropy(Op& op, In self, In labels, Out loss) {
  check_soft_labels(op, self, labels);
  Op::result(loss, self.dtype, {self.shape[0]});
  if (!op.traces()) loss = self->log_softmax(1, at::kFloat).mul_(*labels).sum(1).neg_();
}

void soft_entropy_grad(Op& op, In grad, In self, In labels, Out dx) {
  check_soft_labels(op, self, labels);
  op.check_tensor(grad, kFloats, {{self.shape[0]}});
  Op::result(dx, self.dtype, self.shape);
  if (op.traces()) return;
  const Tensor total = labels->sum(1, /*keepdim=*/true, at::kFloat);
  dx = self->softmax(1, at::kFloat).mul_(total).sub_(*labels).mul_(grad->unsqueeze(1));
}

void binary_entropy_grad(Op& op, In grad, In self, In target, In weight, In pos_weight,
                         int64_t reduction, Out dx) {
  op.check_tensor(self, kFloats);
  op.check_tensor(target, kFloats, {self.shape});
  for (const Arg* factor : {&grad, &weight, &pos_weight}) {
    op.check_optional(*factor, kFloats);
    op.check(factor->shape.broadcasts_to(self.shape), *factor, " must broadcast to ", self);
  }
  op.check_between("reduction", reduction, at::Reduction::None, at::Reduction::Sum);
  Op::result(dx, target.dtype, self.shape);
  if (op.traces()) return;
  const Tensor labels = target->to(at::kFloat);
  const Tensor positive = pos_weight.present() ? labels.mul(*pos_weight) : labels;
  dx = self->to(at::kFloat).sigmoid().mul_(positive.sub(labels).add_(1)).sub_(positive).mul_(*grad);
  if (weight.present()) dx->mul_(*weight);
  if (reduction == at::Reduction::Mean) dx->div_(self->numel());
}

}  // namespace

const Operator kSoftEntropyGrad({
    .schema = "npu_softmax_cross_entropy_with_logits_backward(Tensor grad, Tensor self, Tensor "
              "labels) -> Tensor",
    .summary = "The gradient of `self`.",
    .examples = "half(n), half(n, 4), half(n, 4)",
    .body = soft_entropy_grad,
});

const Operator kSoftEntropy({
    .schema = "npu_softmax_cross_entropy_with_logits(Tensor self, Tensor labels) -> Tensor",
    .summary = "`-(labels * log_softmax(self, 1)).sum(1)`.",
    .examples = "half(n, 4), half(n, 4)",
    .body = soft_entropy,
    .gradient = {.inputs = "self",
                 .saves = "self labels",
                 .formula =
                     [](const Saved& s) {
                       return kSoftEntropyGrad({s.grad(), s["self"], s["labels"]});
                     }},
    .deprecated = "",
});

const Operator kBinaryEntropyGrad({
    .schema = "npu_binary_cross_entropy_with_logits_backward(Tensor grad_output, Tensor self, "
              "Tensor target, Tensor? weight_opt, Tensor? pos_weight_opt, int reduction) -> Tensor",
    .summary = "The gradient of the logits of `binary_cross_entropy_with_logits`. `reduction` is 0 "
               "for none, 1 for the mean and 2 for the sum.",
    .examples = "half(n, 4), half(n, 4), half(n, 4), half(n, 1), half(4), 0",
    .body = binary_entropy_grad,
});

}  // namespace anynpu::backend::loss
