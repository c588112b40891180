#include "torch/npu_ops/quant/arithmetic.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <limits>

#include "ops/matmul/quantized.h"

namespace anynpu::backend {

namespace {

using ops::kDroppedScaleBits;
using ops::kPackedOffsetBits;
using ops::kPackedOffsetPosition;

constexpr int64_t kPackedMark = int64_t{1} << 46;

Tensor round_within(const Tensor& values, double least, double most) {
  return values.round().clamp_(least, most).nan_to_num_();
}

// The signed number in `count` bits of each integer, from bit `first` up.
template <class Position>
Tensor signed_field(const Tensor& integers, const Position& first, int64_t count) {
  const int64_t spare = 8 * integers.element_size() - count;
  return integers.bitwise_left_shift(spare - first).bitwise_right_shift_(spare);
}

Tensor int4_positions(const Tensor& like) {
  return at::arange(0, 32, 4, like.options().dtype(at::kInt));
}

}  // namespace

Tensor pack_int4(const Tensor& values) {
  const Tensor words = values.unflatten(-1, {values.size(-1) / kInt4PerWord, kInt4PerWord});
  const Tensor fields = words.to(at::kInt).bitwise_and(0xF);
  return fields.bitwise_left_shift_(int4_positions(values)).sum(-1, false, at::kInt).contiguous();
}

Tensor unpack_int4(const Tensor& words) {
  return signed_field(words.unsqueeze(-1), int4_positions(words), 4).to(at::kChar).flatten(-2);
}

Tensor convert(const Tensor& values, DType dtype) {
  using Int32 = std::numeric_limits<int32_t>;
  switch (dtype) {
    case kInt8: return round_within(values, -128, 127).to(at::kChar);
    case kUInt8: return round_within(values, 0, 255).to(at::kByte);
    case kInt4: return pack_int4(round_within(values, -8, 7));
    case kInt32:  // The upper bound is not a float32.
      return round_within(values, Int32::min(), Int32::max())
          .to(at::kLong)
          .clamp_max_(Int32::max())
          .to(at::kInt);
    default: return values.to(to_scalar_type(dtype));
  }
}

Tensor rescale(const Tensor& x, Scaling scaling, const Tensor& scale, const Tensor& offset) {
  const Tensor factor = scale.to(at::kFloat);  // It has an axis, so the result is float32 too.
  const Tensor scaled = scaling == Scaling::kDivide ? x / factor : x * factor;
  return offset.defined() ? scaled.add_(offset) : scaled;
}

Tensor quantize(const Tensor& x, Scaling scaling, const Tensor& scale, const Tensor& offset,
                DType dtype) {
  return convert(rescale(x, scaling, scale, offset), dtype).contiguous();
}

Tensor dequantize(const Tensor& values, const Tensor& scale, const Tensor& offset,
                  c10::ScalarType dtype) {
  if (!offset.defined()) return values * scale.to(dtype);
  return (values + offset.to(dtype)).mul_(scale);
}

Tensor pack_scale(const Tensor& scale, const Tensor& offset, bool rounded) {
  constexpr int64_t kUnit = int64_t{1} << kDroppedScaleBits;
  const Tensor bits = scale.view(at::kInt).to(at::kLong);
  if (rounded) bits.add_(bits.bitwise_right_shift(kDroppedScaleBits) & 1).add_(kUnit / 2 - 1);
  Tensor packed = bits.bitwise_and_((int64_t{1} << 32) - kUnit).bitwise_or_(kPackedMark);
  if (!offset.defined()) return packed;
  const Tensor field =
      round_within(offset, -256, 255).to(at::kLong) & ((1 << kPackedOffsetBits) - 1);
  return packed | field.bitwise_left_shift_(kPackedOffsetPosition);
}

Affine read_scale(const Tensor& scale, const Tensor& offset) {
  if (scale.is_floating_point()) return {scale.to(at::kFloat), offset};
  const Tensor held = signed_field(scale, kPackedOffsetPosition, kPackedOffsetBits).to(at::kFloat);
  return {scale.to(at::kInt).view(at::kFloat), offset.defined() ? held + offset : held};
}

}  // namespace anynpu::backend
