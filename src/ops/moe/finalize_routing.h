#pragma once

#include <cstdint>

#include "ops/core/call.h"

// out[t] = x1[t] + x2[t] + the sum over t's slots of scale * (expanded_x[row] + bias[expert]).
namespace anynpu::ops {

ANYNPU_API void moe_finalize_routing(Call& call, const Tensor& expanded_x, const Tensor& x1,
                                     const Tensor& x2, const Tensor& bias, const Tensor& scales,
                                     const Tensor& expanded_row_idx, const Tensor& expert_idx,
                                     Tensor& out);

// Without `scales` a token has one slot, unless `out` arrives with fewer rows than there are slots.
ANYNPU_API void moe_finalize_routing_v2(Call& call, const Tensor& expanded_x,
                                        const Tensor& expanded_row_idx, const Tensor& x1,
                                        const Tensor& x2, const Tensor& bias, const Tensor& scales,
                                        const Tensor& expert_idx, int64_t drop_pad_mode,
                                        Tensor& out);

ANYNPU_API void moe_finalize_routing_v2_grad(Call& call, const Tensor& out_grad,
                                             const Tensor& expanded_row_idx,
                                             const Tensor& expanded_x, const Tensor& scales,
                                             const Tensor& expert_idx, const Tensor& bias,
                                             int64_t drop_pad_mode, int64_t active_num,
                                             int64_t expert_num, int64_t expert_capacity,
                                             Tensor& expanded_x_grad, Tensor& scales_grad);

}  // namespace anynpu::ops
