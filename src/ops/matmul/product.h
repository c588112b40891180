#pragma once

#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"

// Matrix products for groups of rows, on Hopper with CUTLASS. The groups' sizes are read on the
// device, and each result is summed in one fixed order. Every row of every matrix starts at a
// multiple of 16 bytes.
namespace anynpu::ops {

// Row i is at `data + stride * picked[i]`, or without `picked` at `data + stride * i`.
struct PickedRows {
  const void* data = nullptr;
  int64_t stride = 0;  // In bytes, below 2^32.
  const int32_t* picked = nullptr;
};

// Consecutive groups within `rows` rows. Without `ends` there is one, which has them all.
struct RowGroups {
  const int32_t* ends = nullptr;
  int32_t count = 1;
  int32_t rows = 0;
};

// y = x @ weight[group]. The rows after the last group take zero for the product.
struct GroupedMatmul {
  static constexpr std::string_view kName = "GroupedMatmul";
  static constexpr int kDotColumns = 128;

  enum class Epilogue : uint8_t {
    kNone,
    // The weight has twice `outputs` columns. y is the product's SwiGLU, and `hidden`, if it is
    // wanted, the product itself.
    kSwiGlu,
    // The product, times its row's `probs`, is the gradient of a = SwiGLU(hidden). This writes
    // `hidden_grad`, y = probs * a, and dots[column / kDotColumns][row], which sum to product . a.
    kSwiGluGrad,
  };

  DType dtype = DType::kBFloat16;   // Of x and the weight: a 16-bit float, int8 or float8_e4m3.
  DType result = DType::kBFloat16;  // A 16-bit float: the same, if `dtype` is one.
  RowGroups groups;
  int32_t inputs = 0;
  int32_t outputs = 0;
  PickedRows x;

  const void* weight = nullptr;
  bool transposed = false;    // A group's weight lies as [columns, inputs].
  int64_t weight_stride = 0;  // In bytes, as is the next.
  int64_t group_stride = 0;

  // With `bits`, x holds 16-bit floats and is not picked, and the weight integers, as in an
  // IntegerWeight. Its parameters are [groups, runs, outputs]. Not with an epilogue.
  struct Integers {
    int32_t bits = 0;
    int32_t run = 0;
    const void* scale = nullptr;
    const void* offset = nullptr;
  } integers;

  // The product is (sum + sum_bias) * scale * row_scale + bias. Each may be absent, and all but
  // `row_scale` are [groups, outputs]. Not with an epilogue.
  const int32_t* sum_bias = nullptr;
  FloatArray scale;
  const float* row_scale = nullptr;
  FloatArray bias;

  Epilogue epilogue = Epilogue::kNone;
  void* y = nullptr;
  void* hidden = nullptr;
  void* hidden_grad = nullptr;
  const float* probs = nullptr;
  float* dots = nullptr;

  int32_t* counter = nullptr;  // One word of scratch memory.
};

// y[group] = left^T @ right over the group's rows: the gradient of a weight. One of the two may be
// picked.
struct GroupedOuterProduct {
  static constexpr std::string_view kName = "GroupedOuterProduct";

  DType dtype = DType::kBFloat16;  // A 16-bit float.
  RowGroups groups;
  PickedRows left;
  PickedRows right;
  int32_t left_width = 0;
  int32_t right_width = 0;
  void* y = nullptr;

  int32_t* counter = nullptr;  // One word of scratch memory.
};

}  // namespace anynpu::ops
