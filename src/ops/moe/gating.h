#pragma once

#include <cstdint>

#include "ops/core/call.h"

// Choosing each token's experts from the router's logits. On a tie the lower expert comes first.
namespace anynpu::ops {

ANYNPU_API void moe_gating_top_k_softmax(Call& call, const Tensor& x, const Tensor& finished,
                                         int64_t k, Tensor& y, Tensor& expert_idx, Tensor& row_idx);

ANYNPU_API void moe_gating_top_k_softmax_v2(Call& call, const Tensor& x, const Tensor& finished,
                                            int64_t k, int64_t renorm, bool output_softmax,
                                            Tensor& y, Tensor& expert_idx, Tensor& softmax);

ANYNPU_API void moe_gating_top_k(Call& call, const Tensor& x, const Tensor& bias, int64_t k,
                                 int64_t k_group, int64_t group_count, int64_t group_select_mode,
                                 int64_t renorm, int64_t norm_type, bool out_flag,
                                 double routed_scaling_factor, double eps, Tensor& y,
                                 Tensor& expert_idx, Tensor& norm_out);

}  // namespace anynpu::ops
