#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/call.h"

// The checks that MoE operators share.
namespace anynpu::ops::moe {

inline constexpr int64_t kMaxTopk = 512;
// Ascend sorts indices as float32, which counts exactly up to here.
inline constexpr int64_t kMaxSorted = 16777214;
// Rows and slots are numbered in int32.
inline constexpr int64_t kMaxIndexed = INT32_MAX;

inline constexpr DTypes kFloatsAndInt8 = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                          DType::kInt8};

// An optional input, or an absent tensor in place of one without elements. In a call where it is
// `rightly_empty`, such as on a rank that got no rows, one of the right `rank` is kept.
inline Tensor optional(const Tensor& tensor, bool rightly_empty = false, int rank = 2) {
  const bool given = !tensor.shape.empty() || (rightly_empty && tensor.rank() == rank);
  return tensor.present() && given ? tensor : Tensor{.name = tensor.name};
}

struct Matrix {
  Size rows;
  Size width;
};

Matrix check_matrix(const Call& call, const Tensor& tensor, DTypes dtypes = kFloats);

// Floats, [rows, width] or if `padded` [experts, capacity, width].
Matrix check_expanded(const Call& call, const Tensor& tensor, bool padded);

// A 1-D int32 tensor. Returns its length.
Size check_index(const Call& call, const Tensor& tensor);

// Weights of any float type are computed with, but Ascend pairs only some with a type of rows.
void check_weights(const Call& call, const Tensor& weights, const Shape& shape, DType row_dtype);

// Returns slots / topk, which must be whole.
Size count_tokens(const Call& call, Size slots, Size topk);

// Tensors without elements give the natural result here, but not on Ascend.
void limit_empty(const Call& call, const Tensor& tensor);

}  // namespace anynpu::ops::moe
