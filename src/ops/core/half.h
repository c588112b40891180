#pragma once

#include <cstdint>
#include <cstring>

#include "runtime/export.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

// The 16-bit float types, for host and CUDA code. They only convert: to float exactly, and from
// float to nearest even. The engines agree to the bit, except in which NaN they give.
namespace anynpu::ops {

template <class To, class From>
ANYNPU_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  ANYNPU_HOST_DEVICE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const auto word = bit_cast<uint32_t>(value);
    const uint32_t rounded = word + 0x7FFF + ((word >> 16) & 1);
    bits = static_cast<uint16_t>((word & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : rounded >> 16);
#endif
  }

  ANYNPU_HOST_DEVICE explicit operator float() const {
    return bit_cast<float>(static_cast<uint32_t>(bits) << 16);
  }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;

  ANYNPU_HOST_DEVICE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const auto word = bit_cast<uint32_t>(value);
    const uint32_t size = word & 0x7FFFFFFF;
    uint32_t result = 0;
    if (size >= 0x47800000) {  // 65536 and above.
      result = size > 0x7F800000 ? 0x7E00 : 0x7C00;
    } else if (size < 0x38800000) {
      // Below 2^-14. Floats near 0.5 are as far apart as subnormal halves, so the sum rounds right.
      result = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5F) - 0x3F000000;
    } else {
      result = (size - kRebias + 0xFFF + ((size >> 13) & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(result | ((word >> 16) & 0x8000));
#endif
  }

  ANYNPU_HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t size = bits & 0x7FFFU;
    uint32_t word = (size << 13) + (size >= 0x7C00 ? 2 * kRebias : kRebias);
    if (size < 0x400) word = bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24F);
    return bit_cast<float>(word | ((bits & 0x8000U) << 16));
#endif
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
};

}  // namespace anynpu::ops
