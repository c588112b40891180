#pragma once

#include <cstdint>

#include "ops/core/call.h"

// Counting and regrouping rows that are in expert order already.
namespace anynpu::ops {

// out[e] is the number of entries that are at most e.
ANYNPU_API void moe_compute_expert_tokens(Call& call, const Tensor& sorted_experts,
                                          int64_t num_experts, Tensor& out);

// Moves blocks of rows from (rank, expert) order to (expert, rank) order.
ANYNPU_API void moe_re_routing(Call& call, const Tensor& tokens,
                               const Tensor& expert_token_num_per_rank,
                               const Tensor& per_token_scales, int64_t expert_token_num_type,
                               int64_t idx_type, Tensor& permuted_tokens, Tensor& permuted_scales,
                               Tensor& source_rows, Tensor& expert_token_num);

}  // namespace anynpu::ops
