#include <ATen/TensorOperators.h>
#include <ATen/ops/_log_softmax_backward_data.h>

#include "ops/core/limits.h"
#include "runtime/rule_table.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::loss {
namespace {

void check_loss(const Op& op, In scores, In target, In weight, std::string_view reduction,
                double smoothing) {
  op.check_tensor(scores, kFloats);
  op.check_rank(scores, 2);
  const Size rows = scores.shape[0], classes = scores.shape[1];
  op.check(classes != 0, scores.name, " must have a class, got shape ", scores.shape);
  op.check_tensor(target, {kInt64}, {{rows}});
  op.check_optional(weight, {kFloat32}, {{classes}});
  op.check_choice("reduction", reduction, {"mean", "sum", "none"});
  op.check(0 <= smoothing && smoothing < 1, "label_smoothing must be in [0, 1), got ", smoothing);
  op.limit(rules::kCrossEntropyForm, rows.symbolic() || (0 < rows && rows <= 200000), "there are ",
           rows, " rows");
}

// The loss is linear in the log-probabilities. These are its coefficients, less their minus sign:
// `own` for each row's target, and with smoothing `spread` for every class.
struct LossTerms {
  Tensor classes;  // [N, 1]
  Tensor own;      // [N]
  Tensor spread;   // [C]
  Tensor ignored;  // [N]
  Tensor divisor;  // Only for the mean.
};

LossTerms loss_terms(Op& op, In scores, In target, In weight, std::string_view reduction,
                     int64_t ignore_index, double smoothing) {
  const int64_t count = scores.shape[1];
  const Tensor classes =
      checked_indices(op, *target, {.bound = count, .allowed = ignore_index},
                      "target must hold one of the {bound} classes or ignore_index, got {value}");
  const Tensor ignored = *target == ignore_index;
  const Tensor weights = weight.present() ? *weight : scores->new_ones({count}, at::kFloat);
  const Tensor own = weights.index_select(0, classes).masked_fill_(ignored, 0);
  return {.classes = classes.unsqueeze(1),
          .own = smoothing > 0 ? own * (1 - smoothing) : own,
          .spread = smoothing > 0 ? weights * (smoothing / count) : Tensor(),
          .ignored = ignored,
          .divisor = reduction == "mean" ? own.sum() : Tensor()};
}

void cross_entropy(Op& op, In input, In target, In weight, std::string_view reduction,
                   int64_t ignore_index, double smoothing, Out loss, Out log_prob, Out zloss,
                   Out lse) {
  check_loss(op, input, target, weight, reduction, smoothing);
  ops::limit_to_newer_chips(op);
  op.limit(rules::kCrossEntropyForm, op.traces() || ignore_index < input.shape[1],
           "ignore_index is ", ignore_index, " for ", input);
  Op::result(loss, input.dtype, reduction == "none" ? target.shape : Shape{1});
  Op::result(log_prob, input.dtype, input.shape);
  for (Output* each : {&zloss, &lse}) Op::or_empty(*each, input.dtype);
  if (op.traces()) return;

  const LossTerms terms = loss_terms(op, input, target, weight, reduction, ignore_index, smoothing);
  log_prob = input->log_softmax(1);
  loss = log_prob->gather(1, terms.classes).squeeze(1) * terms.own;
  if (terms.spread.defined()) loss->add_((*log_prob * terms.spread).sum(1));
  loss->neg_().masked_fill_(terms.ignored, 0);
  if (reduction != "none") loss = loss->sum(0, true);
  if (terms.divisor.defined()) loss->div_(terms.divisor);
}

void cross_entropy_grad(Op& op, In grad_loss, In log_prob, In target, In weight, In grad_zloss,
                        std::string_view reduction, int64_t ignore_index, double smoothing,
                        Out dx) {
  op.unsupported("grad_zloss", grad_zloss.present() && !grad_zloss.shape.empty());
  check_loss(op, log_prob, target, weight, reduction, smoothing);
  if (reduction == "none") {
    op.check_tensor(grad_loss, kFloats, {target.shape});
  } else {
    op.check_tensor(grad_loss, kFloats, {{1}, Shape()});
  }
  op.limit(rules::kCrossEntropyForm, smoothing == 0, "label_smoothing is ", smoothing);
  op.limit(rules::kCrossEntropyForm,
           reduction != "mean" || (!weight.present() && ignore_index == -100),
           "the mean has a weight or an ignore_index");
  Op::result(dx, log_prob.dtype, log_prob.shape);
  if (op.traces()) return;

  const LossTerms terms =
      loss_terms(op, log_prob, target, weight, reduction, ignore_index, smoothing);
  Tensor grad = -grad_loss->to(at::kFloat);
  if (terms.divisor.defined()) grad.div_(terms.divisor);
  grad = grad.expand_as(*target).masked_fill(terms.ignored, 0);
  const Tensor grad_log_prob =
      terms.spread.defined() ? grad.outer(terms.spread) : log_prob->new_zeros(log_prob->sizes());
  const c10::ScalarType working = grad_log_prob.scalar_type();
  grad_log_prob.scatter_add_(1, terms.classes, (grad * terms.own).to(working).unsqueeze(1));
  dx = at::_log_softmax_backward_data(grad_log_prob, log_prob->to(working), 1, working);
}

}  // namespace

const Operator kCrossEntropyGrad({
    .schema = "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, "
              "Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, str "
              "reduction='mean', int ignore_index=-100, float label_smoothing=0.0, float "
              "lse_square_scale_for_zloss=0.0) -> Tensor",
    .summary = "The gradient of `input`.",
    .examples = "half(1), half(n, 32), arange(n)",
    .body = cross_entropy_grad,
    .unsupported = "lse_square_scale_for_zloss",
    .hints = "lse_for_zloss",
    .sharding = {"loss"},
    .base_formats = kAllFamilies,
});

const Operator kCrossEntropy({
    .schema = "npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, str "
              "reduction='mean', int ignore_index=-100, float label_smoothing=0.0, float "
              "lse_square_scale_for_zloss=0.0, bool return_zloss=False) -> (Tensor, Tensor, "
              "Tensor, Tensor)",
    .summary = "The loss, of shape `[1]` if it is reduced, and the log-probabilities. The other "
               "two results are empty.",
    .examples = "half(n, 32), arange(n)\nfull(n, 32), arange(n), full(32), 'none'",
    .body = cross_entropy,
    .unsupported = "lse_square_scale_for_zloss return_zloss",
    .gradient = {.inputs = "input",
                 .saves = "target weight 1",
                 .formula =
                     [](const Saved& s) {
                       return kCrossEntropyGrad({s.grad(),
                                                 s.result(1),
                                                 s["target"],
                                                 s["weight"],
                                                 {},
                                                 {},
                                                 s["reduction"],
                                                 s["ignore_index"],
                                                 s["label_smoothing"]});
                     }},
    .sharding = {"loss"},
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::loss
