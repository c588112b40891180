#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"
#include "ops/quant/codec.h"

namespace anynpu::ops {

// A row of zeros gives zeros and a scale of 0; a NaN gives a scale of NaN.
struct DynamicQuant {
  static constexpr std::string_view kName = "DynamicQuant";

  int64_t rows = 0;
  int64_t width = 0;
  DType dtype = DType::kFloat32;
  const void* x = nullptr;
  FloatArray smooth;  // [groups, width], of `dtype` or float32. Optional.
  int64_t groups = 1;
  const int32_t* group_ends = nullptr;
  Codec codec;       // Of 8 bits.
  float target = 0;  // What the largest size in a row becomes.
  uint8_t* y = nullptr;
  float* scale = nullptr;

  // The last group also takes any rows beyond its end.
  ANYNPU_HOST_DEVICE int64_t group_of(int64_t row) const {
    int64_t low = 0;
    for (int64_t high = groups - 1; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (group_ends[middle] > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }
};

// Quantises each row once or twice, as v * scale + offset or v / scale + offset. v is x + residual
// or, with gamma, rms_norm of that + beta, and stays in float32.
struct EncodeRows {
  static constexpr std::string_view kName = "EncodeRows";

  // Optional: a float, an int32 or a byte for each column, or with a stride of 0 one for them all.
  struct Numbers {
    const void* data = nullptr;
    DType dtype = DType::kFloat32;
    int64_t stride = 0;

    ANYNPU_HOST_DEVICE float at(int64_t column, float otherwise) const {
      if (data == nullptr) return otherwise;
      const int64_t i = column * stride;
      switch (dtype) {
        case DType::kInt8: return static_cast<const int8_t*>(data)[i];
        case DType::kUInt8: return static_cast<const uint8_t*>(data)[i];
        case DType::kInt32: return static_cast<float>(static_cast<const int32_t*>(data)[i]);
        default: return FloatArray{const_cast<void*>(data), dtype}[i];
      }
    }
  };

  struct Result {
    Numbers scale, offset;
    uint8_t* y = nullptr;  // Null if it is not wanted.
    // If set, each row is then quantised as by DynamicQuant, and has its scale here.
    float* row_scales = nullptr;
    bool is_zeros = false;
  };

  int64_t rows = 0;
  int64_t width = 0;
  DType dtype = DType::kFloat32;  // Of these five. All but the first are optional.
  const void* x = nullptr;
  const void* residual = nullptr;
  void* sum = nullptr;  // Comes with the residual, which comes with gamma.
  const void* gamma = nullptr;
  const void* beta = nullptr;
  float epsilon = 0;

  bool divides = false;
  Codec codec;  // Of 8 bits.
  std::array<Result, 2> results{};

  // Optional: the single zeros that stand for a result that is left out. An int4's takes 4 bytes.
  uint8_t* unused_code = nullptr;
  float* unused_scale = nullptr;

  ANYNPU_HOST_DEVICE void clear_unused() const {
    if (unused_code == nullptr) return;
    for (int i = 0; i < (codec.dtype == DType::kInt4 ? 4 : 1); ++i) unused_code[i] = 0;
    *unused_scale = 0;
  }

  // Integers have one more negative value than positive ones, and given scales may reach it.
  ANYNPU_HOST_DEVICE Codec widened_codec() const {
    Codec widened = codec;
    if (codec.dtype == DType::kInt8 || codec.dtype == DType::kInt4) ++widened.largest;
    return widened;
  }
};

// A step fills one byte with two values, the first in its low bits.
struct PackInt4 {
  static constexpr std::string_view kName = "PackInt4";

  int64_t count = 0;
  const uint8_t* values = nullptr;
  uint8_t* out = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    out[i] = static_cast<uint8_t>(values[2 * i] % 16 + values[2 * i + 1] * 16);
  }
};

void run_on_host(const DynamicQuant& quant);
ANYNPU_API void run_on_host(const EncodeRows& encode);

}  // namespace anynpu::ops
