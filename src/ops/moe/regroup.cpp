#include "ops/moe/regroup.h"

#include "ops/core/limits.h"
#include "ops/index/checks.h"
#include "ops/moe/checks.h"
#include "ops/moe/kernels/routing_indices.h"
#include "ops/moe/steps.h"

namespace anynpu::ops {

using namespace moe;

void moe_compute_expert_tokens(Call& call, const Tensor& sorted_experts, int64_t num_experts,
                               Tensor& out) {
  constexpr int64_t kMaxExperts = 2048;
  const Size count = check_index(call, sorted_experts);
  call.check_between("the length of sorted_experts", count, 0, kMaxSorted + 1);
  call.check_between("num_experts", num_experts, 1, kMaxExperts);
  limit_empty(call, sorted_experts);
  limit_to_newer_chips(call);

  call.output(out, DType::kInt32, {num_experts});
  if (call.traces()) return;

  // A finished token's expert is `num_experts`.
  call.launch(CheckAscending{
      .count = count,
      .values = ints(sorted_experts),
      .least = -1,
      .most = num_experts,
      .report = call.reporter("the experts must be sorted, and from -1 to {bound}, got {value}")});
  call.launch(CountBelow{.count = num_experts,
                         .sorted_keys = sorted_experts.as<int32_t>(),
                         .size = count,
                         .first_key = 1,
                         .out = out.as<int32_t>()});
}

// A stable sort of the rows by their block's expert. Rows beyond all blocks end up last.
void moe_re_routing(Call& call, const Tensor& tokens, const Tensor& expert_token_num_per_rank,
                    const Tensor& per_token_scales, int64_t expert_token_num_type, int64_t idx_type,
                    Tensor& permuted_tokens, Tensor& permuted_scales, Tensor& source_rows,
                    Tensor& expert_token_num) {
  constexpr int64_t kMaxWidth = 16383;
  const Tensor& sizes = expert_token_num_per_rank;
  const auto [rows, width] =
      check_matrix(call, tokens, {DType::kFloat16, DType::kBFloat16, DType::kInt8});
  const auto [ranks, experts] = check_matrix(call, sizes, kIndices);
  call.check_between("the width of tokens", width, 1, kMaxWidth);
  call.check_between("the size of expert_token_num_per_rank", ranks * experts, 1, kMaxIndexed);
  const bool has_scales = optional(per_token_scales, rows == 0, 1).present();
  if (has_scales) call.check_tensor(per_token_scales, {DType::kFloat32}, {{rows}});
  call.check(expert_token_num_type == 1, "expert_token_num_type must be 1, got ",
             expert_token_num_type);
  call.check(idx_type == 0, "idx_type must be 0, got ", idx_type);
  limit_empty(call, tokens);
  limit_to_newer_chips(call);

  call.output(permuted_tokens, tokens.dtype, tokens.shape);
  if (has_scales) call.output(permuted_scales, DType::kFloat32, {rows});
  call.output(source_rows, DType::kInt32, {rows});
  call.output(expert_token_num, sizes.dtype, {experts});
  if (call.traces()) return;

  check_range(call, sizes, 0, rows + 1,
              "expert_token_num_per_rank must hold sizes from 0 to below {bound}, got {value}");
  auto* ends = call.scratch<int64_t>(ranks * experts);
  auto* keys = call.scratch<int32_t>(rows);
  auto* dst = call.scratch<int32_t>(rows);
  call.launch(SumBlocks{.count = ranks + experts,
                        .blocks = {ints(sizes), ranks, experts, rows},
                        .ends = ends,
                        .totals = ints(expert_token_num)});
  call.launch(RowExperts{
      .count = rows,
      .ends = ends,
      .ranks = ranks,
      .experts = experts,
      .keys = keys,
      .report = call.reporter(
          "expert_token_num_per_rank must add up to at most the {bound} tokens, got {value}")});
  call.launch(Permute{
      .sort = with_scratch(
          call, {.keys = {keys}, .count = rows, .dst = dst, .src = source_rows.as<int32_t>()}),
      .spread = make_spread({.dst = dst, .tokens = rows, .rows = rows}, tokens, permuted_tokens),
      .probs = has_scales ? value_copy(per_token_scales, permuted_scales) : ValueCopy{}});
}

}  // namespace anynpu::ops
