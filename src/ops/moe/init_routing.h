#pragma once

#include <cstdint>
#include <span>

#include "ops/core/call.h"

// Expanding tokens into expert order, with counts, capacities and quantization.
namespace anynpu::ops {

ANYNPU_API void moe_init_routing(Call& call, const Tensor& x, const Tensor& row_idx,
                                 const Tensor& expert_idx, int64_t active_num, Tensor& expanded_x,
                                 Tensor& expanded_row_idx, Tensor& expanded_expert_idx);

ANYNPU_API void moe_init_routing_v2(Call& call, const Tensor& x, const Tensor& expert_idx,
                                    int64_t active_num, int64_t expert_capacity, int64_t expert_num,
                                    int64_t drop_pad_mode, int64_t count_or_cumsum_flag,
                                    bool before_capacity_flag, Tensor& expanded_x,
                                    Tensor& expanded_row_idx, Tensor& count_or_cumsum,
                                    Tensor& count_before_capacity);

ANYNPU_API void moe_init_routing_v2_grad(Call& call, const Tensor& expanded_x_grad,
                                         const Tensor& expanded_row_idx, int64_t top_k,
                                         int64_t drop_pad_mode, int64_t active_num, Tensor& x_grad);

// Without quantization, an `expanded_x` that arrives as int8 gets x rounded and saturated.
ANYNPU_API void moe_init_routing_v3(
    Call& call, const Tensor& x, const Tensor& expert_idx, const Tensor& scale,
    const Tensor& offset, int64_t active_num, int64_t expert_capacity, int64_t expert_num,
    int64_t drop_pad_mode, int64_t expert_tokens_num_type, bool expert_tokens_num_flag,
    int64_t quant_mode, std::span<const int64_t> active_expert_range, int64_t row_idx_type,
    Tensor& expanded_x, Tensor& expanded_row_idx, Tensor& expert_tokens, Tensor& expanded_scale);

}  // namespace anynpu::ops
