#include "ops/moe/gating.h"

#include "ops/core/limits.h"
#include "ops/moe/checks.h"
#include "ops/moe/kernels/gate.h"
#include "ops/moe/steps.h"

namespace anynpu::ops {

using namespace moe;

namespace {

constexpr int64_t kMaxSoftmaxK = 1024;
constexpr int64_t kMaxGroupedExperts = 2048;

// The two outputs that all gates have: the shape of `x` with k for its last axis.
void declare_choices(Call& call, const Tensor& x, int64_t k, Tensor& y, Tensor& expert_idx) {
  const Shape shape = x.shape.with_size(-1, k);
  call.check_between("the number of experts", x.shape[-1], 0, kMaxIndexed);
  call.check_between("tokens * k", shape.numel(), 0, kMaxIndexed);
  call.output(y, x.dtype, shape);
  call.output(expert_idx, DType::kInt32, shape);
}

Gate make_gate(Call& call, const Tensor& x, const Tensor& finished, const Tensor& y,
               const Tensor& expert_idx) {
  Gate gate{.logits = floats(x),
            .tokens = x.shape.empty() ? Size(0) : x.shape.before(-1).numel(),
            .experts = x.shape[-1],
            .k = y.shape[-1],
            .weights = floats(y),
            .chosen = expert_idx.as<int32_t>()};
  gate.finished = optional(finished).as<uint8_t>();
  if (gate.experts > Gate::kMaxSharedExperts)
    gate.scratch = call.scratch<uint32_t>(gate.tokens * gate.ranks_per_token());
  return gate;
}

void plan_softmax_gate(Call& call, const Tensor& x, const Tensor& finished, int64_t k, Tensor& y,
                       Tensor& expert_idx) {
  call.check_tensor(x, kFloats);
  call.check_rank(x, 2, 3);
  call.check_between("k", k, 0, min(x.shape[-1], kMaxSoftmaxK));
  call.limit(rules::kFusedForm, k > 0, "k is 0");
  call.check_optional(optional(finished), {DType::kBool}, {x.shape.before(-1)});
  declare_choices(call, x, k, y, expert_idx);
}

}  // namespace

void moe_gating_top_k_softmax(Call& call, const Tensor& x, const Tensor& finished, int64_t k,
                              Tensor& y, Tensor& expert_idx, Tensor& row_idx) {
  plan_softmax_gate(call, x, finished, k, y, expert_idx);
  call.output(row_idx, DType::kInt32, y.shape);
  if (call.traces()) return;

  Gate gate = make_gate(call, x, finished, y, expert_idx);
  gate.slot_numbers = row_idx.as<int32_t>();
  call.launch(gate);
}

void moe_gating_top_k_softmax_v2(Call& call, const Tensor& x, const Tensor& finished, int64_t k,
                                 int64_t renorm, bool output_softmax, Tensor& y, Tensor& expert_idx,
                                 Tensor& softmax) {
  call.check_between("renorm", renorm, 0, 1);
  plan_softmax_gate(call, x, finished, k, y, expert_idx);
  if (output_softmax && renorm == 0) call.output(softmax, DType::kFloat32, x.shape);
  if (call.traces()) return;

  Gate gate = make_gate(call, x, finished, y, expert_idx);
  if (renorm == 1) {
    gate.score = Gate::Score::kLogit;
    gate.weight = Gate::Weight::kSoftmax;
  } else if (output_softmax) {
    gate.scores = softmax.as<float>();
  }
  call.launch(gate);
}

void moe_gating_top_k(Call& call, const Tensor& x, const Tensor& bias, int64_t k, int64_t k_group,
                      int64_t group_count, int64_t group_select_mode, int64_t renorm,
                      int64_t norm_type, bool out_flag, double routed_scaling_factor, double eps,
                      Tensor& y, Tensor& expert_idx, Tensor& norm_out) {
  const Size experts = check_matrix(call, x).width;
  if (optional(bias).present()) call.check_tensor(bias, {x.dtype}, {{experts}});
  call.check_between("the number of experts", experts, 1, kMaxGroupedExperts);
  call.check_between("group_select_mode", group_select_mode, 0, 1);
  call.check_between("renorm", renorm, 0, 1);
  call.check_between("norm_type", norm_type, 0, 2);
  call.check(group_count >= 1 && experts % group_count == 0, "group_count must divide the ",
             experts, " experts, got ", group_count);
  const Size group_size = experts / group_count;
  call.check(group_size >= 2 || group_select_mode == 0,
             "group_select_mode 1 needs two experts in a group, got ", group_size);
  call.check_between("group_count * (the group size rounded up to 32)",
                     group_count * ((group_size + 31) / 32 * 32), 1, kMaxGroupedExperts);
  call.check_between("k_group", k_group, 1, group_count);
  call.check_between("k", k, 1, k_group * group_size);
  limit_empty(call, x);
  limit_to_newer_chips(call);
  call.limit(rules::kFusedForm, call.traces() || group_size > 2,
             "a group should have more than two experts, got ", group_size);
  call.limit(rules::kFusedForm, (renorm == 0 && norm_type != 2) || chip_is(k950), "renorm is ",
             renorm, " and norm_type ", norm_type);

  declare_choices(call, x, k, y, expert_idx);
  if (out_flag) call.output(norm_out, DType::kFloat32, x.shape);
  if (call.traces()) return;

  Gate gate = make_gate(call, x, {}, y, expert_idx);
  gate.score = static_cast<Gate::Score>(norm_type);
  gate.weight = norm_type != 0 || renorm == 1 ? Gate::Weight::kShare : Gate::Weight::kScore;
  gate.bias = floats(optional(bias));
  gate.groups = group_count;
  gate.kept_groups = k_group;
  gate.judge_by_two = group_select_mode == 1;
  gate.eps = static_cast<float>(eps);
  gate.scale = static_cast<float>(routed_scaling_factor);
  if (out_flag) gate.scores = norm_out.as<float>();
  call.launch(gate);
}

}  // namespace anynpu::ops
