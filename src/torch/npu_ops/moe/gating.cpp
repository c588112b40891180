// Choosing each token's experts.

#include "ops/moe/gating.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

#include "runtime/rule_table.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::moe {
namespace {

void softmax_gate(Op& op, In x, int64_t k, In finished, int64_t renorm, bool output_softmax, Out y,
                  Out experts, Out softmax) {
  ops::moe_gating_top_k_softmax_v2(op, op.dense(x), op.dense(finished), k, renorm, output_softmax,
                                   y, experts, softmax);
  Op::or_empty(softmax, kFloat32);
}

// The scores are written whatever `out_flag` says, since the gradient needs them.
void grouped_gate(Op& op, In x, int64_t k, In bias, int64_t k_group, int64_t group_count,
                  int64_t select_mode, int64_t renorm, int64_t norm_type, double scale, double eps,
                  Out y, Out experts, Out scores) {
  ops::moe_gating_top_k(op, op.dense(x), op.dense(bias), k, k_group, group_count, select_mode,
                        renorm, norm_type, /*out_flag=*/true, scale, eps, y, experts, scores);
}

// Of x, from the scores and the int64 experts. `s` has the other arguments.
Tensor gate_gradient(const Arguments& s, const Tensor& scores, const Tensor& experts,
                     const Tensor& dy) {
  const Tensor picked = scores.gather(1, experts);
  const int64_t norm_type = s["norm_type"].toInt();

  Tensor grad = dy.to(at::kFloat) * s["routed_scaling_factor"].toDouble();
  if (norm_type != 0 || s["renorm"].toInt() == 1) {
    const Tensor total = picked.sum(1, true) + s["eps"].toDouble();
    grad = (grad - (grad * picked).sum(1, true) / total) / total;
  }
  const auto spread = [&](const Tensor& values) {
    return scores.new_zeros_symint(scores.sym_sizes()).scatter(1, experts, values);
  };
  if (norm_type == 0) return scores * (spread(grad) - (grad * picked).sum(1, true));
  if (norm_type == 1) return spread(grad * picked * (1 - picked));
  // With s = sqrt(softplus(x)), sigmoid(x) is 1 - exp(-s * s).
  return spread(at::where(picked > 0, grad * (-picked * picked).expm1() / (-2 * picked), 0));
}

// The choice of experts is constant, so the bias's gradient is zero.
Tensors grouped_gate_formula(const Saved& s) {
  return {gate_gradient(s, s.result(2).toTensor(), s.result(1).toTensor().to(at::kLong), s.grad()),
          {}};
}

void grouped_gate_grad(Op& op, Out dx) {
  const Arg scores = op.tensor("x_norm"), dy = op.tensor("grad_y"),
            experts = op.tensor("expertIdx");
  op.check_tensor(scores, {kFloat32});
  op.check_rank(scores, 2);
  op.check_rank(dy, 2);
  op.check_tensor(dy, kFloats, {{scores.shape[0], dy.shape[1]}});
  op.check_between("the last axis of grad_y", dy.shape[1], 1, scores.shape[1]);
  op.check_tensor(experts, {kInt32}, {dy.shape});
  const int64_t norm_type = op.arguments()["norm_type"].toInt();
  op.check_between("norm_type", norm_type, 0, 2);
  op.check_between("renorm", op.arguments()["renorm"].toInt(), 0, 1);
  op.limit(rules::kFusedForm, norm_type == 1 && scores.shape[1] <= 2048,
           "norm_type should be 1, with at most 2048 experts, got ", norm_type, " and ", scores);
  Op::result(dx, dy.dtype, scores.shape);
  if (op.traces()) return;

  const Tensor chosen =
      checked_indices(op, *experts, {.bound = scores.shape[1]},
                      "expertIdx must be within the {bound} experts, got {value}");
  dx = gate_gradient(op.arguments(), *scores, chosen, *dy);
}

}  // namespace

const Operator kSoftmaxGate({
    .schema = "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, "
              "Tensor, Tensor)",
    .summary = "The `k` largest of `softmax(x)`, their experts, and slot numbers for "
               "`npu_moe_init_routing`.",
    .examples = "full(n, 8), arange(n) % 2 == 0, 3",
    .body = ops::moe_gating_top_k_softmax,
    .base_formats = kAllFamilies,
});

const Operator kSoftmaxGateV2({
    .schema = "npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, int? "
              "renorm=0, bool? output_softmax=False) -> (Tensor, Tensor, Tensor)",
    .summary = "Softmax and top-k, or with `renorm` top-k and softmax. Returns the weights, the "
               "experts and, in the first order, the whole softmax if asked.",
    .examples = "full(n, 8), k=3, output_softmax=True",
    .body = softmax_gate,
    .base_formats = kAllFamilies,
});

const Operator kGroupedGate({
    .schema = "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, "
              "Tensor? tid2eid=None, int k_group=1, int group_count=1, int group_select_mode=0, "
              "int renorm=0, int norm_type=0, bool out_flag=False, float "
              "routed_scaling_factor=1.0, float eps=1e-20) -> (Tensor, Tensor, Tensor)",
    .summary = "Top-k within the best groups, by softmax, sigmoid or sqrt(softplus) and a bias. "
               "Returns the weights, the experts and all scores.",
    .examples = "full(n, 8), 3\nfull(n, 16), 3, bias=full(16), group_count=4, norm_type=2",
    .body = grouped_gate,
    .unsupported = "input_ids tid2eid",
    .hints = "out_flag",
    .gradient = {.inputs = "x bias", .saves = "1 2", .formula = grouped_gate_formula},
    .base_formats = kAllFamilies,
});

const Operator kGroupedGateGrad({
    .schema =
        "npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, int "
        "renorm=0, int norm_type=0, float routed_scaling_factor=1.0, float eps=1e-20) -> Tensor",
    .summary =
        "The gradient of `x`, from the scores and the experts that `npu_moe_gating_top_k` gave.",
    .examples = "full(n, 8) / 2, half(n, 3), full(n, 8).argsort(1)[:, :3].int(), norm_type=1",
    .body = grouped_gate_grad,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::moe
