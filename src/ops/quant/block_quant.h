#pragma once

#include "ops/core/call.h"
#include "ops/quant/blocks.h"

// Quantisers with a scale for each block. x is float32, float16 or bfloat16, and y has the dtype
// that holder_of() gives. Two float4 values of the last axis share a byte.
//
// MX scales are uint8, and go in pairs of consecutive blocks: where x has an axis of length n in
// blocks of b, its scales have one of ceil(n / 2b), and they have a last axis of 2.
namespace anynpu::ops {

struct MxFormat {
  Codec codec;
  MxRule rule;
};

ANYNPU_API Shape shape_of_codes(const Call& call, const Shape& values, DType dtype);
ANYNPU_API Shape shape_of_mx_scales(const Shape& values, int64_t axis, int64_t block = kMxBlock);

// `axis` is not negative.
ANYNPU_API void quantize_mx(Call& call, const Tensor& x, int64_t axis, int64_t block,
                            const MxFormat& format, Tensor& y, Tensor& scale);

// Along the last axis, and also along the one before it.
ANYNPU_API void quantize_mx_twice(Call& call, const Tensor& x, const MxFormat& format, Tensor& y1,
                                  Tensor& scale1, Tensor& y2, Tensor& scale2);

// In squares of the last two axes, whose scales are repeated to serve for either axis.
ANYNPU_API void quantize_mx_squares(Call& call, const Tensor& x, const MxFormat& format, Tensor& y,
                                    Tensor& scale1, Tensor& scale2);

// Along the first axis of a matrix, starting anew with each group of rows. The pairs of group g,
// which begins at row r, begin at r / 64 + g. `ends` is int32, and must have been checked.
ANYNPU_API void quantize_mx_groups(Call& call, const Tensor& x, const Tensor& ends,
                                   const MxFormat& format, Tensor& y, Tensor& scale);

// Along the last axis, after each kOuterBlock values were divided by a float32 scale. x is 16-bit,
// with rows that are aligned to 16 bytes.
ANYNPU_API void quantize_mx_two_levels(Call& call, const Tensor& x, const MxFormat& format,
                                       Tensor& y, Tensor& outer_scale, Tensor& scale);

// Blocks of the last two axes, each with the float32 scale that maps its largest size to `target`.
ANYNPU_API void quantize_blocks(Call& call, const Tensor& x, int64_t height, int64_t width,
                                const Codec& codec, float target, Tensor& y, Tensor& scale);

// x, or x / scale for the one float32 scale that its largest size gave.
ANYNPU_API void encode_tensor(Call& call, const Tensor& x, const Tensor& scale, const Codec& codec,
                              Tensor& y);

}  // namespace anynpu::ops
