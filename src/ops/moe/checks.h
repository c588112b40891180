#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "ops/core/call.h"

// The checks that MoE operators share.
namespace anynpu::ops::moe {

inline constexpr int64_t kMaxTopk = 512;
// Ascend sorts indices as float32, which counts exactly up to here.
inline constexpr int64_t kMaxSorted = 16777214;
// Rows and slots are numbered in int32.
inline constexpr int64_t kMaxIndexed = INT32_MAX;

inline constexpr std::initializer_list<DType> kFloatsAndInt8 = {DType::kFloat32, DType::kFloat16,
                                                                DType::kBFloat16, DType::kInt8};

// An optional input, or an absent tensor in place of one without elements. In a call where it is
// `rightly_empty`, such as on a rank that got no rows, one of the right `rank` is kept.
inline Tensor optional(const Tensor& tensor, bool rightly_empty = false, int rank = 2) {
  const bool given = tensor.shape.numel() > 0 || (rightly_empty && tensor.shape.rank() == rank);
  return tensor.present() && given ? tensor : Tensor{};
}

// Both bounds are allowed.
void check_between(const Call& call, std::string_view what, int64_t value, int64_t low,
                   int64_t high);

struct Matrix {
  int64_t rows;
  int64_t width;
};

Matrix check_matrix(const Call& call, std::string_view argument, const Tensor& tensor,
                    std::initializer_list<DType> dtypes = kFloats);

// Floats, [rows, width] or if `padded` [experts, capacity, width].
Matrix check_expanded(const Call& call, std::string_view argument, const Tensor& tensor,
                      bool padded);

// A 1-D int32 tensor. Returns its length.
int64_t check_index(const Call& call, std::string_view argument, const Tensor& tensor);

void check_tensor(const Call& call, std::string_view argument, const Tensor& tensor,
                  std::initializer_list<DType> dtypes, const Shape& shape);

// Weights of any float type are computed with, but Ascend pairs only some with a type of rows.
void check_weights(const Call& call, std::string_view argument, const Tensor& weights,
                   const Shape& shape, DType row_dtype);

// Returns slots / topk, which must be whole.
int64_t count_tokens(const Call& call, int64_t slots, int64_t topk);

// Tensors without elements give the natural result here, but not on Ascend.
void limit_empty(const Call& call, std::string_view argument, const Tensor& tensor);

}  // namespace anynpu::ops::moe
