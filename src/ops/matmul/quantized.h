#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "ops/core/dispatch.h"
#include "runtime/export.h"

namespace anynpu::ops {

// An [inputs, outputs] matrix of signed integers. Two int4 share a byte along the contiguous axis,
// the first in its low bits.
struct IntegerWeight {
  const void* data = nullptr;
  int32_t bits = 8;         // Or 4.
  bool transposed = false;  // It lies as [outputs, inputs].
  int64_t stride = 0;       // In bytes.

  // For float inputs it stands for (value + offset) * scale. Both are contiguous [runs, outputs] in
  // the inputs' dtype, and the offset is optional.
  const void* scale = nullptr;
  const void* offset = nullptr;
  int32_t run = 0;  // The inputs that share them. The last run may be shorter.
};

// An int64 can hold the top 19 bits of a float32 scale, and a whole offset of 9 bits.
inline constexpr int kDroppedScaleBits = 13, kPackedOffsetPosition = 37, kPackedOffsetBits = 9;

// From a sum to the result: (sum + sum_bias) * scale * row_scale + offset + bias. All are optional.
struct SumsToResult {
  const int32_t* sum_bias = nullptr;
  FloatArray scale;
  const float* row_scale = nullptr;
  const float* offset = nullptr;
  FloatArray bias;

  DType dtype = DType::kBFloat16;  // A float; int8, which rounds and saturates; or int32, unscaled.
  void* y = nullptr;               // Contiguous.
  int32_t outputs = 0;

  const int64_t* packed_scale = nullptr;  // In place of `scale`. Its offset adds to `offset`.
  bool packs_scale = false;               // `scale` and `offset` count as if they had been packed.
  int32_t scale_stride = 1, offset_stride = 1;  // 0 for a single value.

  struct Column {
    int32_t sum_bias;
    float scale, offset, bias;
  };

  ANYNPU_HOST_DEVICE Column factors_of(int32_t column) const {
    // Adding -0 changes nothing, not even a zero's sign.
    Column own{sum_bias != nullptr ? sum_bias[column] : 0, scale ? scale[column * scale_stride] : 1,
               offset != nullptr ? offset[column * offset_stride] : -0.0F,
               bias ? bias[column] : -0.0F};
    if (packed_scale != nullptr) {
      const int64_t word = packed_scale[column * scale_stride];
      constexpr int kSpare = 64 - kPackedOffsetBits;
      own.scale = bit_cast<float>(static_cast<uint32_t>(word));
      own.offset += static_cast<float>(word << (kSpare - kPackedOffsetPosition) >> kSpare);
    } else if (packs_scale) {
      own.scale = bit_cast<float>(bit_cast<uint32_t>(own.scale) & ~0U << kDroppedScaleBits);
      own.offset = round_within(own.offset, 1 << (kPackedOffsetBits - 1));
    }
    return own;
  }

  // To a whole number from -bound to below bound.
  ANYNPU_HOST_DEVICE static float round_within(float value, float bound) {
    return std::isnan(value) ? 0 : fminf(fmaxf(rintf(value), -bound), bound - 1);
  }

  // `Sum` is int32_t or float.
  template <class Sum>
  ANYNPU_HOST_DEVICE void operator()(int64_t row, int32_t column, Sum sum, const Column& by) const {
    const int64_t index = row * outputs + column;
    if constexpr (std::is_integral_v<Sum>) {
      sum = static_cast<Sum>(int64_t{sum} + by.sum_bias);
      if (dtype == DType::kInt32) {
        static_cast<int32_t*>(y)[index] = sum;
        return;
      }
    }
    float value = static_cast<float>(sum) * by.scale;
    if (row_scale != nullptr) value *= row_scale[row];
    value += by.offset;
    value += by.bias;
    if (dtype != DType::kInt8) return FloatArray{y, dtype}.set(index, value);
    static_cast<int8_t*>(y)[index] = static_cast<int8_t>(round_within(value, 128));
  }
};

// x @ weight, which reads the weight as it lies. int8 inputs need an int8 weight, and sum exactly.
//
// The CUDA form takes 16-bit floats or int8. The rows of x, the weight and its parameters must
// start at and span multiples of 16 bytes, and the weight's run must be all inputs or a multiple
// of 32.
struct QuantizedMatmul {
  static constexpr std::string_view kName = "QuantizedMatmul";
  static constexpr int kGpuColumns = 256, kGpuRows = 64, kGpuDepth = 64;  // Of a block's step.

  static constexpr int kMaxGpuInputs = 1 << 24;

  DType dtype = DType::kBFloat16;  // Of x.
  int32_t rows = 0, inputs = 0, outputs = 0;
  const void* x = nullptr;
  int64_t x_stride = 0;  // In bytes.
  IntegerWeight weight;
  SumsToResult result;

  // A GPU splits the inputs among blocks, and needs scratch memory for [parts(), rows, outputs].
  uint32_t* sums = nullptr;

  constexpr int parts() const {
    // Two for each processor of an H100. It is the same for any GPU, and so are the results.
    constexpr int64_t kBlocks = 264, kLeastSteps = 4;
    const int64_t tiles =
        int64_t{(outputs + kGpuColumns - 1) / kGpuColumns} * ((rows + kGpuRows - 1) / kGpuRows);
    const int64_t most = std::max<int64_t>(inputs / (kGpuDepth * kLeastSteps), 1);
    return static_cast<int>(std::clamp<int64_t>(kBlocks / tiles, 1, most));
  }
};

// Host only: some columns of a weight for float inputs, as the floats that they stand for. They are
// contiguous, and transposed if the weight is.
struct ExpandColumns {
  static constexpr std::string_view kName = "ExpandColumns";

  QuantizedMatmul product;  // Without rows or a result.
  int64_t first = 0, count = 0;
  void* out = nullptr;
};

ANYNPU_API void run_on_host(const QuantizedMatmul& product);
ANYNPU_API void run_on_host(const ExpandColumns& expand);

}  // namespace anynpu::ops
