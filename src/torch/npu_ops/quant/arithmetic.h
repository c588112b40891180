#pragma once

#include "torch/npu_ops/core/describe.h"

// The arithmetic of quantisation. An undefined offset stands for none.
namespace anynpu::backend {

// An int32 holds eight signed 4-bit values of the last axis, the first in its lowest bits.
inline constexpr int64_t kInt4PerWord = 8;
at::Tensor pack_int4(const at::Tensor& values);
at::Tensor unpack_int4(const at::Tensor& words);

// Casts to a float type, or rounds half to even and saturates. kInt4 gives packed int32.
at::Tensor convert(const at::Tensor& values, DType dtype);

// x * scale + offset, or with x / scale, in float32.
enum class Scaling : uint8_t { kMultiply, kDivide };
at::Tensor rescale(const at::Tensor& x, Scaling scaling, const at::Tensor& scale,
                   const at::Tensor& offset);
// convert() of that.
at::Tensor quantize(const at::Tensor& x, Scaling scaling, const at::Tensor& scale,
                    const at::Tensor& offset, DType dtype = kInt8);

// (values + offset) * scale, computed in `dtype`.
at::Tensor dequantize(const at::Tensor& values, const at::Tensor& scale, const at::Tensor& offset,
                      c10::ScalarType dtype);

// A scale and an offset in float32.
struct Affine {
  at::Tensor scale;
  at::Tensor offset;
};

// An int64 can hold both: the top 19 bits of the float, and a whole offset of 9 bits.
at::Tensor pack_scale(const at::Tensor& scale, const at::Tensor& offset, bool rounded = false);
// `scale` is floats or packed. The offset in a packed one adds to `offset`.
Affine read_scale(const at::Tensor& scale, const at::Tensor& offset = {});

}  // namespace anynpu::backend
