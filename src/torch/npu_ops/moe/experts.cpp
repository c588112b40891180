// A whole layer of experts as one operator: permute, product, SwiGLU, product, unpermute.

#include "torch/npu_ops/moe/experts.h"

#include "ops/moe/checks.h"
#include "ops/moe/experts.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::moe {
namespace {

struct ExpertArguments {
  In ids, probs, gate_up, down, group_list;
  int64_t group_list_type;

  // `like` is [tokens, hidden]. Returns the shape of the first product.
  Shape check(const Op& op, In like) const {
    op.check_tensor(like, kFloats);
    op.check_rank(like, 2);
    const Size tokens = like.shape[0], hidden = like.shape[1];
    op.check_tensor(ids, kIndices);
    op.check(ids.rank() == 2 && ids.shape[0] == tokens, "expert_ids must be [tokens, topk] for ",
             tokens, " tokens, got shape ", ids.shape);
    op.check_between("topk", ids.shape[1], 1, ops::moe::kMaxTopk);
    op.check_between("the number of expert_ids", ids.numel(), 0, ops::moe::kMaxSorted);
    op.check_tensor(probs, {like.dtype, kFloat32}, {ids.shape});
    op.check_tensor(down, {like.dtype});
    op.check_rank(down, 3);
    const Size experts = down.shape[0], width = down.shape[1];
    op.check(experts > 0 && width > 0 && hidden > 0,
             "down must be [experts, width, hidden] with no size 0, got shape ", down.shape);
    op.check_shape(down, {experts, width, hidden});
    op.check_tensor(gate_up, {like.dtype}, {{experts, hidden, 2 * width}});
    op.check_optional(group_list, {kInt64}, {{experts}});
    op.check_between("group_list_type", group_list_type, 0, 1);
    return {ids.numel(), 2 * width};
  }

  // Returns the experts with their rows, and the row of each slot.
  std::pair<Experts, ops::Tensor> sort(Op& op) const {
    ops::moe::SortedRows sorted;
    op.output(sorted.places, kInt32, {ids.numel()});
    op.output(sorted.tokens, kInt32, {ids.numel()});
    op.output(sorted.probs, kFloat32, {ids.numel()});
    if (!group_list.present()) op.output(sorted.ends, kInt32, {down.shape[0]});
    ops::moe::sort_rows(op, op.dense(ids), op.dense(probs), sorted);
    const Tensor ends =
        group_list.present()
            ? group_ends(op, group_list, static_cast<GroupListType>(group_list_type), ids.numel())
            : op.made(sorted.ends);
    return {{*gate_up, *down, op.made(sorted.tokens), op.made(sorted.probs), ends}, sorted.places};
  }
};

void moe_experts(Op& op, In x, In ids, In probs, In gate_up, In down, In group_list,
                 int64_t group_list_type, bool keep_hidden, Out y, Out hidden) {
  const ExpertArguments given{ids, probs, gate_up, down, group_list, group_list_type};
  const Shape first = given.check(op, x);
  op.output(y, x.dtype, x.shape);
  op.output(hidden, x.dtype, keep_hidden ? first : first.with_size(0, 0));
  if (op.traces() || y.shape.empty()) return;
  const auto [experts, places] = given.sort(op);
  const Tensor rows = apply_experts(op, experts, *x, keep_hidden ? op.made(hidden) : Tensor());
  ops::moe::sum_rows(op, op.dense("rows", rows), places, op.dense(probs), y);
}

// A weight that lies transposed gets its gradient so, which spares autograd a copy.
Shape gradient_shape(In weight, bool transposed) {
  return transposed ? Shape{weight.shape[0], weight.shape[2], weight.shape[1]} : weight.shape;
}

void moe_experts_backward(Op& op, In grad, In x, In ids, In probs, In gate_up, In down, In hidden,
                          In group_list, int64_t group_list_type, bool transposed, Out dx,
                          Out dprobs, Out dgate_up, Out ddown) {
  const ExpertArguments given{ids, probs, gate_up, down, group_list, group_list_type};
  op.check_tensor(hidden, {grad.dtype}, {given.check(op, grad)});
  op.check_optional(x, {grad.dtype}, {grad.shape});
  op.output(dx, grad.dtype, grad.shape);
  op.output(dprobs, probs.dtype, probs.shape);
  if (x.present()) {
    op.output(dgate_up, grad.dtype, gradient_shape(gate_up, transposed));
    op.output(ddown, grad.dtype, gradient_shape(down, transposed));
  }
  if (op.traces()) return;

  ExpertGradients gradients;
  if (x.present()) {
    gradients.gate_up = transposed ? op.made(dgate_up).mT() : op.made(dgate_up);
    gradients.down = transposed ? op.made(ddown).mT() : op.made(ddown);
  }
  if (grad.shape.empty()) {
    if (x.present()) gradients.gate_up.zero_();
    if (x.present()) gradients.down.zero_();
    return;
  }
  const auto [experts, places] = given.sort(op);
  differentiate_experts(op, experts, *grad, *x, *hidden, gradients);
  ops::moe::sum_rows(op, op.dense("rows", gradients.rows), places, {}, dx);
  ops::moe::sum_parts(op, op.dense("parts", gradients.prob_parts), places, dprobs);
}

const Operator kExpertsBackward({
    .schema = "anynpu::_moe_experts_backward(Tensor grad, Tensor? x, Tensor expert_ids, Tensor "
              "probs, Tensor gate_up, Tensor down, Tensor hidden, Tensor? group_list, int "
              "group_list_type, bool transposed) -> (Tensor, Tensor, Tensor, Tensor)",
    .examples = "half(n, 16), half(n, 16), ints(3, n, 2), full(n, 2), half(3, 16, 16), half(3, 8, "
                "16), half(2 * n, 16), None, 0, False",
    .body = moe_experts_backward,
    .flops =
        [](const Arguments& a) {
          return (a.given("x") ? 6 : 3) * a.tensor("hidden").numel() * a.tensor("grad").size(1);
        },
});

const Operator kExperts({
    .schema = "anynpu::_moe_experts(Tensor x, Tensor expert_ids, Tensor probs, Tensor gate_up, "
              "Tensor down, Tensor? group_list=None, int group_list_type=0, bool keep_hidden=True) "
              "-> (Tensor, Tensor)",
    .examples = "half(n, 16), ints(3, n, 2), full(n, 2), half(3, 16, 16) / 4, half(3, 8, 16) / 4",
    .body = moe_experts,
    .gradient = {.inputs = "x probs gate_up down",
                 .saves = "x!gate_up x!down expert_ids probs gate_up down group_list 1",
                 .formula = [](const Saved& s) -> Tensors {
                   const bool transposed = s.tensor("gate_up").sym_stride(2) != 1;
                   Tensors grads = kExpertsBackward(
                       {s.grad(), s.tensor("x"), s["expert_ids"], s["probs"], s["gate_up"],
                        s["down"], s.result(1), s["group_list"], s["group_list_type"], transposed});
                   for (size_t i = 2; transposed && i < grads.size(); ++i) {
                     if (grads[i].defined()) grads[i] = grads[i].mT();
                   }
                   return grads;
                 }},
    .flops =
        [](const Arguments& a) {
          return 6 * a.tensor("expert_ids").numel() * a.tensor("x").size(1) *
                 a.tensor("down").size(1);
        },
});

}  // namespace
}  // namespace anynpu::backend::moe
