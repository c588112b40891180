#pragma once

#include <array>
#include <cstdint>

#include "ops/attention/dropout_bits.h"
#include "ops/core/call.h"

// Dropout masks are little-endian bit streams in which 1 keeps an element.
namespace anynpu::ops {

// `count` bits, in whole 16-byte words. They depend on the seed and the offset alone, and are the
// same on both engines. A generator that supplies the two must then advance its offset by 4.
ANYNPU_API void dropout_gen_mask(Call& call, Size count, double keep_prob, Size seed, Size offset,
                                 Tensor& mask);

// factors[m, i, j] is `kept` if the bit at `first + m * steps[0] + i * steps[1] + j` is 1, else 0.
ANYNPU_API void dropout_factors(Call& call, const dropout::Bits& bits, int64_t first,
                                std::array<int64_t, 2> steps, const Shape& shape, float kept,
                                Tensor& factors);

}  // namespace anynpu::ops
