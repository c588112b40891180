#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "ops/core/dispatch.h"

namespace anynpu::ops::moe {

// Fills int8 rows from their tokens, rounding half to even. A row without a slot is zero.
struct Quantize {
  static constexpr std::string_view kName = "moe::Quantize";

  const int32_t* row_slots = nullptr;  // -1 for none.
  int64_t rows = 0;
  int64_t topk = 1;
  int64_t width = 0;
  FloatArray tokens;
  int8_t* out = nullptr;

  // Static: token * scale + offset, with one value of each, or neither.
  const float* scale = nullptr;
  const float* offset = nullptr;

  // Dynamic, if `row_scales` is set: token * smooth, scaled so that its largest size is 127.
  float* row_scales = nullptr;
  const float* smooth = nullptr;
  const int32_t* smooth_rows = nullptr;  // By slot. Null if `smooth` has one row.

  // `team` is the threads that share the row; see team.h.
  template <class T, class Team>
  ANYNPU_HOST_DEVICE void run(int64_t row, const Team& team) const {
    const int64_t slot = row_slots[row];
    int8_t* to = out + row * width;
    if (slot < 0) {
      team.for_each(width, [&](int64_t i) { to[i] = 0; });
      if (row_scales != nullptr) team.once([&] { row_scales[row] = 0; });
      return;
    }

    const T* token = static_cast<const T*>(tokens.data) + slot / topk * width;
    if (row_scales == nullptr) {
      const float factor = scale != nullptr ? *scale : 1;
      const float shift = offset != nullptr ? *offset : 0;
      team.for_each(width, [&](int64_t i) { to[i] = to_int8(float(token[i]) * factor + shift); });
      return;
    }

    const float* factors = smooth_rows != nullptr ? smooth + smooth_rows[slot] * width : smooth;
    const auto value = [&](int64_t i) {
      return float(token[i]) * (factors != nullptr ? factors[i] : 1);
    };
    // As bits, sizes keep their order and NaN is the largest.
    const uint32_t largest = team.max(
        width, uint32_t{0}, [&](int64_t i) { return bit_cast<uint32_t>(fabsf(value(i))); });
    const float step = bit_cast<float>(largest) / 127;
    team.for_each(width, [&](int64_t i) { to[i] = to_int8(value(i) / step); });
    team.once([&] { row_scales[row] = step; });
  }

  // Saturates. NaN, as from a row of zeros, gives 0.
  ANYNPU_HOST_DEVICE static int8_t to_int8(float value) {
    constexpr float kRounder = 0x1.8p23F;  // Floats of this size are whole numbers.
    const float bounded = value >= -128 ? (value < 127 ? value : 127) : (value < -128 ? -128 : 0);
    return static_cast<int8_t>((bounded + kRounder) - kRounder);
  }
};

void run_on_host(const Quantize& quantize);

}  // namespace anynpu::ops::moe
