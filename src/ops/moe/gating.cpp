#include "ops/moe/gating.h"

#include <algorithm>
#include <array>

#include "ops/moe/checks.h"
#include "ops/moe/kernels/gate.h"
#include "ops/moe/steps.h"

namespace anynpu::ops {

using namespace moe;

namespace {

constexpr int64_t kMaxSoftmaxK = 1024;
constexpr int64_t kMaxGroupedExperts = 2048;

// Declares the two outputs that all gates have: the shape of `x` with k for its last axis.
Gate declare_gate(Call& call, const Tensor& x, int64_t k, Tensor& y, Tensor& expert_idx) {
  std::array<int64_t, 3> sizes{};
  const auto leading = x.shape.sizes().first(x.shape.rank() - 1);
  *std::ranges::copy(leading, sizes.begin()).out = k;
  const auto shape = Shape(std::span(sizes).first(x.shape.rank()));
  check_between(call, "the number of experts", x.shape[-1], 0, kMaxIndexed);
  check_between(call, "tokens * k", shape.numel(), 0, kMaxIndexed);
  call.output("y", y, x.dtype, shape);
  call.output("expert_idx", expert_idx, DType::kInt32, shape);

  Gate gate{.logits = floats(x),
            .tokens = x.shape.numel() > 0 ? Shape(leading).numel() : 0,
            .experts = x.shape[-1],
            .k = k,
            .weights = floats(y),
            .chosen = expert_idx.as<int32_t>()};
  if (gate.experts > Gate::kMaxSharedExperts)
    gate.scratch = call.scratch<uint32_t>(gate.tokens * gate.ranks_per_token());
  return gate;
}

Gate declare_softmax_gate(Call& call, const Tensor& x, const Tensor& finished, int64_t k, Tensor& y,
                          Tensor& expert_idx) {
  call.check_dtype("x", x, kFloats);
  const int rank = x.shape.rank();
  call.check(rank == 2 || rank == 3, "x must be 2-D or 3-D, got shape ", x.shape);
  check_between(call, "k", k, 0, std::min(x.shape[-1], kMaxSoftmaxK));
  const Tensor flags = optional(finished);
  if (flags.present())
    check_tensor(call, "finished", flags, {DType::kBool}, Shape(x.shape.sizes().first(rank - 1)));

  Gate gate = declare_gate(call, x, k, y, expert_idx);
  gate.finished = flags.as<uint8_t>();
  return gate;
}

}  // namespace

void moe_gating_top_k_softmax(Call& call, const Tensor& x, const Tensor& finished, int64_t k,
                              Tensor& y, Tensor& expert_idx, Tensor& row_idx) {
  Gate gate = declare_softmax_gate(call, x, finished, k, y, expert_idx);
  call.output("row_idx", row_idx, DType::kInt32, y.shape);
  gate.slot_numbers = row_idx.as<int32_t>();
  call.launch(gate);
}

void moe_gating_top_k_softmax_v2(Call& call, const Tensor& x, const Tensor& finished, int64_t k,
                                 int64_t renorm, bool output_softmax, Tensor& y, Tensor& expert_idx,
                                 Tensor& softmax) {
  check_between(call, "renorm", renorm, 0, 1);
  Gate gate = declare_softmax_gate(call, x, finished, k, y, expert_idx);
  if (renorm == 1) {
    gate.score = Gate::Score::kLogit;
    gate.weight = Gate::Weight::kSoftmax;
  } else if (output_softmax) {
    call.output("softmax", softmax, DType::kFloat32, x.shape);
    gate.scores = softmax.as<float>();
  }
  call.launch(gate);
}

void moe_gating_top_k(Call& call, const Tensor& x, const Tensor& bias, int64_t k, int64_t k_group,
                      int64_t group_count, int64_t group_select_mode, int64_t renorm,
                      int64_t norm_type, bool out_flag, double routed_scaling_factor, double eps,
                      Tensor& y, Tensor& expert_idx, Tensor& norm_out) {
  const int64_t experts = check_matrix(call, "x", x).width;
  if (optional(bias).present()) check_tensor(call, "bias", bias, {x.dtype}, {experts});
  check_between(call, "the number of experts", experts, 1, kMaxGroupedExperts);
  check_between(call, "group_select_mode", group_select_mode, 0, 1);
  check_between(call, "renorm", renorm, 0, 1);
  check_between(call, "norm_type", norm_type, 0, 2);
  call.check(group_count >= 1 && experts % group_count == 0, "group_count must divide the ",
             experts, " experts, got ", group_count);
  const int64_t group_size = experts / group_count;
  call.check(group_size >= 2 || group_select_mode == 0,
             "group_select_mode 1 needs two experts in a group, got ", group_size);
  check_between(call, "group_count * (the group size rounded up to 32)",
                group_count * ((group_size + 31) / 32 * 32), 1, kMaxGroupedExperts);
  check_between(call, "k_group", k_group, 1, group_count);
  check_between(call, "k", k, 1, k_group * group_size);
  limit_empty(call, "x", x);

  Gate gate = declare_gate(call, x, k, y, expert_idx);
  gate.score = static_cast<Gate::Score>(norm_type);
  gate.weight = norm_type != 0 || renorm == 1 ? Gate::Weight::kShare : Gate::Weight::kScore;
  gate.bias = floats(optional(bias));
  gate.groups = group_count;
  gate.kept_groups = k_group;
  gate.judge_by_two = group_select_mode == 1;
  gate.eps = static_cast<float>(eps);
  gate.scale = static_cast<float>(routed_scaling_factor);
  if (out_flag) {
    call.output("norm_out", norm_out, DType::kFloat32, x.shape);
    gate.scores = norm_out.as<float>();
  }
  call.launch(gate);
}

}  // namespace anynpu::ops
