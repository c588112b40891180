#pragma once

#include <cstdint>
#include <string_view>

#include "ops/attention/dropout_bits.h"
#include "ops/core/for_each.h"

// ForEach kernels.
namespace anynpu::ops::dropout {

using ops::run_on_host;

// One byte a step. Bytes from `drawn` on are padding.
struct DrawBits {
  static constexpr std::string_view kName = "dropout::DrawBits";

  int64_t count = 0;
  int64_t drawn = 0;
  Bits bits;
  uint8_t* mask = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    mask[i] = i < drawn ? static_cast<uint8_t>(bits.draw<1>({i})[0]) : 0;
  }
};

// A step takes those bits of one byte that belong to one row.
struct ReadBits {
  static constexpr std::string_view kName = "dropout::ReadBits";

  int64_t count = 0;
  int64_t row_bytes = 0;
  Bits bits;
  int64_t first = 0;
  int64_t matrix_step = 0;
  int64_t row_step = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  float kept = 0;
  float* factors = nullptr;

  ANYNPU_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / row_bytes;
    const int64_t start = first + row / rows * matrix_step + row % rows * row_step;
    const int64_t index = start / 8 + i % row_bytes;
    const uint32_t byte = bits.at<1>({index})[0];
    for (int bit = 0; bit < 8; ++bit) {
      const int64_t column = index * 8 + bit - start;
      if (column < 0 || column >= columns) continue;
      factors[row * columns + column] = kept * static_cast<float>((byte >> bit) & 1);
    }
  }
};

}  // namespace anynpu::ops::dropout
