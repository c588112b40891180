#pragma once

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

}  // namespace anynpu::ops
