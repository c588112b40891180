#pragma once

#include <cstdint>
#include <span>

#include "ops/core/call.h"

// Token permutation by expert id, with and without expert parallelism.
//
// `sorted_indices` maps a slot, token * topk + choice, to its row in the permuted tensor. `range`
// is empty, or the rows [start, end) of the whole sorted order that this rank holds.
namespace anynpu::ops {

ANYNPU_API void moe_token_permute(Call& call, const Tensor& tokens, const Tensor& indices,
                                  Size num_out_tokens, bool padded_mode, Tensor& permuted_tokens,
                                  Tensor& sorted_indices);

ANYNPU_API void moe_token_permute_grad(Call& call, const Tensor& permuted_tokens_grad,
                                       const Tensor& sorted_indices, int64_t num_topk,
                                       bool padded_mode, Tensor& tokens_grad);

ANYNPU_API void moe_token_unpermute(Call& call, const Tensor& permuted_tokens,
                                    const Tensor& sorted_indices, const Tensor& probs,
                                    bool padded_mode, std::span<const int64_t> restore_shape,
                                    Tensor& tokens);

// Without `permuted_tokens`, the row count is that which `permuted_tokens_grad` arrives with.
ANYNPU_API void moe_token_unpermute_grad(Call& call, const Tensor& permuted_tokens,
                                         const Tensor& tokens_grad, const Tensor& sorted_indices,
                                         const Tensor& probs, bool padded_mode,
                                         std::span<const int64_t> restore_shape,
                                         Tensor& permuted_tokens_grad, Tensor& probs_grad);

// The range {0, 0} means everything if `permuted_tokens` arrives with a row for every slot.
ANYNPU_API void moe_token_permute_with_ep(Call& call, const Tensor& tokens, const Tensor& indices,
                                          const Tensor& probs, Sizes range, Size num_out_tokens,
                                          bool padded_mode, Tensor& permuted_tokens,
                                          Tensor& sorted_indices, Tensor& permuted_probs);

ANYNPU_API void moe_token_permute_with_ep_grad(Call& call, const Tensor& permuted_tokens_grad,
                                               const Tensor& sorted_indices,
                                               const Tensor& permuted_probs_grad, int64_t num_topk,
                                               Sizes range, bool padded_mode, Tensor& tokens_grad,
                                               Tensor& probs_grad);

ANYNPU_API void moe_token_unpermute_with_ep(Call& call, const Tensor& permuted_tokens,
                                            const Tensor& sorted_indices, const Tensor& probs,
                                            int64_t num_topk, Sizes range, bool padded_mode,
                                            std::span<const int64_t> restore_shape, Tensor& tokens);

// The row count is that which `permuted_tokens_grad` arrives with, else that of `permuted_tokens`,
// else the length of the range.
ANYNPU_API void moe_token_unpermute_with_ep_grad(Call& call, const Tensor& tokens_grad,
                                                 const Tensor& sorted_indices,
                                                 const Tensor& permuted_tokens, const Tensor& probs,
                                                 bool padded_mode,
                                                 std::span<const int64_t> restore_shape,
                                                 Sizes range, int64_t num_topk,
                                                 Tensor& permuted_tokens_grad, Tensor& probs_grad);

}  // namespace anynpu::ops
