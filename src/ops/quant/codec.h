#pragma once

#include <cmath>
#include <cstdint>

#include "ops/core/dtype.h"
#include "ops/core/half.h"

// The formats that quantisers write. The float8 and float4 ones are those of the OCP Microscaling
// Formats specification 1.0; float4_e1m2 holds the quarters from 0 to 1.75.
namespace anynpu::ops {

enum class Rounding : uint8_t { kNearestEven, kNearestAway, kDown };

constexpr bool is_float4(DType dtype) {
  return dtype == DType::kFloat4E2M1 || dtype == DType::kFloat4E1M2;
}

// The dtype of a PyTorch tensor of such codes, as Ascend returns it.
constexpr DType holder_of(DType dtype) {
  if (dtype == DType::kInt4) return DType::kInt32;
  return is_float4(dtype) || dtype == DType::kHiFloat8 ? DType::kUInt8 : dtype;
}

// Encoding saturates, and NaN gives 0. Integers round half to even, and HiFloat8 away from zero.
struct Codec {
  DType dtype = DType::kInt8;  // An int4 code takes a byte.
  Rounding rounding = Rounding::kNearestEven;
  float largest = 127;
  uint32_t bits = 8;
  // For the formats that are a sign, an exponent and a fraction.
  uint32_t fraction_bits = 0;
  uint32_t least_exponent = 0;  // Of a normal value, as a float32 holds it.

  static constexpr Codec of(DType dtype, Rounding rounding = Rounding::kNearestEven) {
    switch (dtype) {
      case DType::kFloat8E4M3: return {dtype, rounding, 448, 8, 3, 127 - 6};
      case DType::kFloat8E5M2: return {dtype, rounding, 57344, 8, 2, 127 - 14};
      case DType::kFloat4E2M1: return {dtype, rounding, 6, 4, 1, 127};
      case DType::kFloat4E1M2: return {dtype, rounding, 1.75, 4, 2, 127};
      case DType::kHiFloat8: return {dtype, rounding, 32768};
      default: return {dtype, rounding, dtype == DType::kInt4 ? 7.F : 127.F};
    }
  }

  ANYNPU_HOST_DEVICE bool is_minifloat() const { return fraction_bits != 0; }
  // Where the code of this element lies.
  ANYNPU_HOST_DEVICE int64_t byte_of(int64_t element) const { return element >> (bits == 4); }

  // A size is rounded by adding a float32 whose last place is the format's step at that size. The
  // addend's low bits count the codes of lower exponents, so the sum's low bits are the code. With
  // the size's exponent, or least_exponent if that is larger, the addend's bits are
  // `exponent * addend_step() + addend_base()`.
  ANYNPU_HOST_DEVICE uint32_t addend_step() const { return (1U << 23) + (1U << fraction_bits); }
  ANYNPU_HOST_DEVICE uint32_t addend_base() const {
    return ((23 - fraction_bits) << 23) - (least_exponent << fraction_bits);
  }
  // Set in a size, it lifts ties and changes no other rounding.
  ANYNPU_HOST_DEVICE uint32_t tie_bit() const { return rounding == Rounding::kNearestAway ? 1 : 0; }

  ANYNPU_HOST_DEVICE float decode_minifloat(uint32_t code) const {
    const uint32_t sign = 1U << (bits - 1), size = code & (sign - 1);
    const uint32_t normal = (size << (23 - fraction_bits)) + ((least_exponent - 1) << 23);
    float value = bit_cast<float>(normal);
    if (size >> fraction_bits == 0) value = 2 * value - bit_cast<float>(least_exponent << 23);
    if (value > largest) value = dtype == DType::kFloat8E5M2 && size == 0x7C ? INFINITY : NAN;
    return (code & sign) != 0 ? -value : value;
  }
};

// A scale of an MX block is 2^(code - 127).
inline constexpr uint32_t kNanScale = 0xFF;

ANYNPU_HOST_DEVICE inline float decode_scale(uint32_t code) {
  return code == kNanScale ? NAN : bit_cast<float>(code == 0 ? 1U << 22 : code << 23);
}
ANYNPU_HOST_DEVICE inline float inverse_of_scale(uint32_t code) {
  return decode_scale(code == kNanScale ? code : 254 - code);
}

}  // namespace anynpu::ops
