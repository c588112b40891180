#pragma once

#include <cuda_fp8.h>

#include "ops/cast/hifloat8_tables.cuh"
#include "ops/quant/codec.h"

// Encoding runs of values that a thread holds in registers.
namespace anynpu::ops {

// The larger size, or NaN if either is.
__device__ inline float larger_size(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(fabsf(a)), "f"(fabsf(b)));
  return result;
#else
  return __uint_as_float(max(__float_as_uint(fabsf(a)), __float_as_uint(fabsf(b))));
#endif
}

// Rare, so kept out of line.
static __device__ __noinline__ float divide_slowly(float value, float scale) {
  const float quotient = value / scale;
  return isnan(quotient) ? 0 : quotient;
}

// Divides finite values by a scale that their largest size gave. NaN gives 0. With the rounded
// reciprocal, one correction makes a quotient exact, unless something underflows or overflows.
class Divisor {
 public:
  __device__ explicit Divisor(float scale) : scale_(scale), inverse_(1 / scale) {}

  template <int kSize>
  __device__ void divide(float (&values)[kSize]) const {
    if (scale_ > 0x1p-60F && scale_ < 0x1p60F) {
#pragma unroll
      for (float& value : values) {
        const float near = value * inverse_;
        value = __fmaf_rn(-__fmaf_rn(near, scale_, -value), inverse_, near);
      }
    } else {
#pragma unroll
      for (float& value : values) value = divide_slowly(value, scale_);
    }
  }

 private:
  float scale_;
  float inverse_;
};

// Up to eight codes: the first four, from the low bits up, and the rest.
struct Codes {
  uint32_t words[2] = {};

  template <int kSize, class Code>
  __device__ static Codes of(uint32_t bits, const Code& code) {
    Codes codes;
#pragma unroll
    for (int i = kSize - 1; i >= 0; --i) {
      codes.words[i / 4] = codes.words[i / 4] * (1U << bits) + code(i);
    }
    return codes;
  }

  template <int kSize>
  __device__ void store_bytes(uint8_t* aligned) const {
    if constexpr (kSize == 8) {
      *reinterpret_cast<uint2*>(aligned) = {words[0], words[1]};
    } else if constexpr (kSize == 4) {
      *reinterpret_cast<uint32_t*>(aligned) = words[0];
    } else {
      *aligned = static_cast<uint8_t>(words[0]);
    }
  }

  // Eight, at a multiple of eight.
  __device__ void store(const Codec& codec, uint8_t* y, int64_t element) const {
    if (codec.bits == 8) {
      store_bytes<8>(y + element);
    } else {
      *reinterpret_cast<uint32_t*>(y + (element >> 1)) = words[0] | words[1] << 16;
    }
  }
};

template <bool kDown>
__device__ uint32_t encode_minifloat(const Codec& codec, float value) {
  const uint32_t size = __float_as_uint(fminf(fabsf(value), codec.largest)) | codec.tie_bit();
  const float addend = __uint_as_float(max(size >> 23, codec.least_exponent) * codec.addend_step() +
                                       codec.addend_base());
  const float sum = __uint_as_float(size) + addend;
  const uint32_t sign = (__float_as_uint(value) >> (32 - codec.bits)) & (1U << (codec.bits - 1));
  uint32_t code = __float_as_uint(sum) & 0x7F;
  if (kDown) {
    const float excess = sum - addend - __uint_as_float(size);
    code += sign != 0 ? excess < 0 : -uint32_t{excess > 0};
  }
  return code | sign;
}

// No value may be NaN.
template <int kSize>
__device__ Codes encode_minifloats(const Codec& codec, const float (&values)[kSize]) {
#if __CUDA_ARCH__ >= 890
  if constexpr (kSize % 4 == 0) {
    const auto convert = [&](__nv_fp8_interpretation_t format) {
      const auto pair = [&](int i) -> uint32_t {
        return __nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE, format);
      };
      Codes codes;
#pragma unroll
      for (int i = 0; i < kSize; i += 4) codes.words[i / 4] = pair(i) | pair(i + 2) << 16;
      return codes;
    };
    if (codec.bits == 8 && codec.rounding == Rounding::kNearestEven) {
      return codec.dtype == DType::kFloat8E4M3 ? convert(__NV_E4M3) : convert(__NV_E5M2);
    }
  }
#endif
  if (codec.rounding == Rounding::kDown) {
    return Codes::of<kSize>(codec.bits,
                            [&](int i) { return encode_minifloat<true>(codec, values[i]); });
  }
  return Codes::of<kSize>(codec.bits,
                          [&](int i) { return encode_minifloat<false>(codec, values[i]); });
}

// Likewise, for any format.
template <int kSize>
__device__ Codes encode_values(const Codec& codec, const float (&values)[kSize]) {
  if (codec.is_minifloat()) return encode_minifloats(codec, values);
  const auto bounded = [&](int i) {
    return fmaxf(fminf(values[i], codec.largest), -codec.largest);
  };
  if (codec.dtype == DType::kHiFloat8) {
    return Codes::of<kSize>(8, [&](int i) -> uint32_t {
      return __ldg(hifloat8::kOnDevice.codes +
                   (__float_as_uint(bounded(i)) >> hifloat8::kKeyShift));
    });
  }
  // Floats of this size are whole numbers.
  return Codes::of<kSize>(8, [&](int i) { return __float_as_uint(bounded(i) + 0x1.8p23F) & 0xFF; });
}

}  // namespace anynpu::ops
