#pragma once

#include <algorithm>
#include <cstdint>

// HiFloat8 (arXiv 2409.16626), as the tables in which both engines look up their casts.
//
// After the sign, a prefix says how many fraction bits there are. The exponent E has the rest, as a
// sign and a magnitude without its leading 1:
//
//   prefix    0000        0001  001  01    10    11
//   |E|       16 to 22    0     1    2, 3  4-7   8-15
//   fraction  0 (E < 0)   3     3    3     2     1
namespace anynpu::ops::hifloat8 {

inline constexpr uint32_t kSign = 0x80, kInfinity = 0x6F, kNan = 0x80;

// Ties go away from zero, so only a float32's sign, exponent and first four fraction bits decide
// its code. They are its key, once adding 0 has set a NaN's first fraction bit.
inline constexpr int kKeyShift = 19;
inline constexpr int kKeys = 1 << (32 - kKeyShift);

struct Tables {
  alignas(16) uint8_t codes[kKeys];  // By key.
  uint32_t bits[256];                // Of the float32, by code.
};

extern const Tables kOnHost;

constexpr int fraction_bits(int exponent) {
  const int size = std::max(exponent, -exponent);
  return size < 4 ? 3 : size < 8 ? 2 : size < 16 ? 1 : 0;
}

// The code of 2^exponent. Those of the values up to the next power follow it.
constexpr uint32_t first_code(int exponent) {
  const int size = std::max(exponent, -exponent), width = fraction_bits(exponent);
  if (size >= 16) return exponent + 23;
  if (size <= 1) return exponent < 0 ? 0x18 : 0x08 << size;
  return 0x70 - 0x20 * width + (exponent < 0 ? 0x10 : 0) + (size << width);
}

// For a positive key. From 40960 on, the nearest code is that of infinity, which stands at 49152.
constexpr uint32_t nearest_code(int key) {
  const int exponent = (key >> 4) - 127, sixteenths = key & 15;
  if (exponent == 128 && sixteenths != 0) return kNan;
  if (exponent > 15 || (exponent == 15 && sixteenths >= 4)) return kInfinity;
  if (exponent < -22) return exponent == -23 ? 1 : 0;
  const int width = fraction_bits(exponent);
  const int fraction = (sixteenths + (8 >> width)) >> (4 - width);
  return fraction == 1 << width ? first_code(exponent + 1) : first_code(exponent) + fraction;
}

constexpr Tables make_tables() {
  Tables tables{};
  for (int key = 0; key < kKeys / 2; ++key) {
    const uint32_t code = tables.codes[key] = nearest_code(key);
    tables.codes[key + kKeys / 2] = code == 0 ? 0 : code | kSign;
  }
  for (int exponent = -22; exponent <= 15; ++exponent) {
    const int width = fraction_bits(exponent);
    for (int fraction = 0; fraction < 1 << width; ++fraction) {
      tables.bits[first_code(exponent) + fraction] = (exponent + 127) << 23 | fraction
                                                                                  << (23 - width);
    }
  }
  tables.bits[kInfinity] = 0x7F800000;
  for (int code = 1; code < 128; ++code) tables.bits[code | kSign] = tables.bits[code] | 1U << 31;
  tables.bits[kNan] = 0x7FC00000;
  return tables;
}

}  // namespace anynpu::ops::hifloat8
