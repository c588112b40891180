#pragma once

#include <cstdint>

#include "ops/core/call.h"
#include "ops/moe/kernels/indices.h"
#include "ops/moe/kernels/rows.h"
#include "ops/moe/kernels/sort.h"

// Kernels and short sequences of them, set up from tensors that have been checked.
namespace anynpu::ops::moe {

inline FloatArray floats(const Tensor& tensor) { return {tensor.data, tensor.dtype}; }
inline IntArray ints(const Tensor& tensor) { return {tensor.data, tensor.dtype}; }
inline ValueCopy value_copy(const Tensor& from, const Tensor& to) {
  return {from.data, to.data, size_of(to.dtype)};
}

Tensor scratch_tensor(Call& call, DType dtype, int64_t count);

// Slots by the caller's row numbers, which must be -1 or below `places`.
Slots checked(const Call& call, Slots slots, int64_t places);

// Reports a value that is not from `low` up to below `bound`. `rule` is a literal.
void check_range(Call& call, const Tensor& values, int64_t low, int64_t bound,
                 std::string_view rule);

// Gives the sort its scratch memory.
Sort with_scratch(Call& call, Sort sort);

// Sets every element of an integer tensor to 0 or -1, or of any tensor to 0.
void fill(Call& call, const Tensor& tensor, int32_t value);

// The first place of each key from 0 to `keys`, the last being where the keys below it end.
const int32_t* key_offsets(Call& call, const Sort& sort, int64_t keys);

// A permuted tensor may have any shape, and is taken as rows of the width that the tokens have.
Spread make_spread(const Slots& slots, const Tensor& tokens, const Tensor& out);
Combine make_combine(const Slots& slots, const Tensor& rows, const Tensor& weights,
                     const Tensor& out);

// The gradients of a Combine. Without `weights`, `rows`, `bias` and `weights_grad` are not used.
void combine_backward(Call& call, const Slots& slots, const Tensor& tokens_grad, const Tensor& rows,
                      const Tensor& weights, const Tensor& rows_grad, const Tensor& weights_grad,
                      const ExpertBias& bias = {});

}  // namespace anynpu::ops::moe
