#pragma once

#include <cstdint>
#include <span>

#include "ops/core/call.h"

// Token permutation by a [tokens, experts] routing map, with dense probs of the same shape.
//
// Dropless, `sorted_indices` maps a slot to its row. With `drop_and_pad` every expert has the same
// number of rows, and it maps a row to its token.
namespace anynpu::ops {

ANYNPU_API void moe_token_permute_with_routing_map(Call& call, const Tensor& tokens,
                                                   const Tensor& routing_map, const Tensor& probs,
                                                   Size num_out_tokens, bool drop_and_pad,
                                                   Tensor& permuted_tokens, Tensor& permuted_probs,
                                                   Tensor& sorted_indices);

ANYNPU_API void moe_token_permute_with_routing_map_grad(
    Call& call, const Tensor& permuted_tokens_grad, const Tensor& permuted_probs_grad,
    const Tensor& sorted_indices, const Tensor& routing_map, Size num_experts, Size num_tokens,
    bool drop_and_pad, Tensor& tokens_grad, Tensor& probs_grad);

ANYNPU_API void moe_token_unpermute_with_routing_map(
    Call& call, const Tensor& permuted_tokens, const Tensor& sorted_indices,
    const Tensor& routing_map, const Tensor& probs, bool drop_and_pad,
    std::span<const int64_t> restore_shape, Tensor& tokens, Tensor& out_index,
    Tensor& permute_token_id, Tensor& permuted_probs);

ANYNPU_API void moe_token_unpermute_with_routing_map_grad(
    Call& call, const Tensor& tokens_grad, const Tensor& out_index, const Tensor& permute_token_id,
    const Tensor& routing_map, const Tensor& permuted_tokens, const Tensor& probs,
    bool drop_and_pad, std::span<const int64_t> restore_shape, Tensor& permuted_tokens_grad,
    Tensor& probs_grad);

}  // namespace anynpu::ops
