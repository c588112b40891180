#include "ops/quant/block_quant.h"

namespace anynpu::ops {
namespace {

Size blocks_in(Size length, int64_t block) { return (length + (block - 1)) / block; }

void declare_codes(Call& call, const Tensor& x, const Codec& codec, Tensor& y) {
  call.check_tensor(x, kFloats);
  call.output(y, holder_of(codec.dtype), shape_of_codes(call, x.shape, codec.dtype));
}

BlockQuant mx_kernel(const Tensor& x, const MxFormat& format, const Blocks& blocks,
                     const Tensor& y) {
  return {.blocks = blocks,
          .codec = format.codec,
          .rule = format.rule,
          .target = format.codec.largest,
          .dtype = x.dtype,
          .x = x.data,
          .y = y.as<uint8_t>()};
}

BlockQuant mx_along(const Tensor& x, int64_t axis, int64_t block, const MxFormat& format,
                    const Tensor& y, const Tensor& scale) {
  const int64_t before = x.shape.before(axis).numel(), length = x.shape[axis];
  const int64_t after = x.shape.from(axis + 1).numel(), count = 2 * scale.shape[axis];
  if (after == 1) {
    BlockQuant quant = mx_kernel(
        x, format,
        {.rows = before, .columns = length, .width = block, .strips = before, .across = count}, y);
    quant.row_scales = scale.as<uint8_t>();
    return quant;
  }
  BlockQuant quant = mx_kernel(x, format,
                               {.matrices = before,
                                .rows = length,
                                .columns = after,
                                .height = block,
                                .strips = count,
                                .across = after},
                               y);
  quant.column_scales = scale.as<uint8_t>();
  return quant;
}

}  // namespace

Shape shape_of_codes(const Call& call, const Shape& values, DType dtype) {
  const int64_t together = dtype == DType::kInt4 ? 8 : (is_float4(dtype) ? 2 : 1);
  if (together == 1) return values;
  call.check(values.rank() > 0 && values[-1] % together == 0, "for ", dtype,
             " the last axis must be a multiple of ", together, ", got shape ", values);
  return values.with_size(-1, values[-1] / together);
}

Shape shape_of_mx_scales(const Shape& values, int64_t axis, int64_t block) {
  return values.with_size(axis, blocks_in(values[axis], 2 * block)) + Shape{2};
}

void quantize_mx(Call& call, const Tensor& x, int64_t axis, int64_t block, const MxFormat& format,
                 Tensor& y, Tensor& scale) {
  declare_codes(call, x, format.codec, y);
  call.output(scale, DType::kUInt8, shape_of_mx_scales(x.shape, axis, block));
  if (!call.traces()) call.launch(mx_along(x, axis, block, format, y, scale));
}

void quantize_mx_twice(Call& call, const Tensor& x, const MxFormat& format, Tensor& y1,
                       Tensor& scale1, Tensor& y2, Tensor& scale2) {
  declare_codes(call, x, format.codec, y1);
  declare_codes(call, x, format.codec, y2);
  call.output(scale1, DType::kUInt8, shape_of_mx_scales(x.shape, -1));
  call.output(scale2, DType::kUInt8, shape_of_mx_scales(x.shape, -2));
  if (call.traces()) return;
  const DualAxisQuant quant{mx_along(x, x.rank() - 1, kMxBlock, format, y1, scale1),
                            mx_along(x, x.rank() - 2, kMxBlock, format, y2, scale2)};
  if (quant.along_columns.column_scales != nullptr) return call.launch(quant);
  call.launch(quant.along_rows);  // With one column, both go along rows.
  call.launch(quant.along_columns);
}

void quantize_mx_squares(Call& call, const Tensor& x, const MxFormat& format, Tensor& y,
                         Tensor& scale1, Tensor& scale2) {
  declare_codes(call, x, format.codec, y);
  call.output(scale1, DType::kUInt8, shape_of_mx_scales(x.shape, -1));
  call.output(scale2, DType::kUInt8, shape_of_mx_scales(x.shape, -2));
  if (call.traces()) return;
  BlockQuant quant = mx_kernel(x, format,
                               {.matrices = x.shape.before(-2).numel(),
                                .rows = x.shape[-2],
                                .columns = x.shape[-1],
                                .height = kMxBlock,
                                .width = kMxBlock,
                                .strips = 2 * scale2.shape[-3],
                                .across = 2 * scale1.shape[-2]},
                               y);
  quant.row_scales = scale1.as<uint8_t>();
  quant.column_scales = scale2.as<uint8_t>();
  call.launch(quant);
}

void quantize_mx_groups(Call& call, const Tensor& x, const Tensor& ends, const MxFormat& format,
                        Tensor& y, Tensor& scale) {
  declare_codes(call, x, format.codec, y);
  const Size pairs = x.shape[0] / (2 * kMxBlock) + ends.numel();
  call.output(scale, DType::kUInt8, {pairs, x.shape[1], 2});
  if (call.traces()) return;
  BlockQuant quant = mx_kernel(x, format,
                               {.rows = x.shape[0],
                                .columns = x.shape[1],
                                .height = kMxBlock,
                                .strips = 2 * pairs,
                                .across = x.shape[1],
                                .groups = ends.numel(),
                                .group_ends = ends.as<int32_t>()},
                               y);
  quant.column_scales = scale.as<uint8_t>();
  call.launch(quant);
}

void quantize_mx_two_levels(Call& call, const Tensor& x, const MxFormat& format, Tensor& y,
                            Tensor& outer_scale, Tensor& scale) {
  declare_codes(call, x, format.codec, y);
  call.output(outer_scale, DType::kFloat32,
              x.shape.with_size(-1, blocks_in(x.shape[-1], kOuterBlock)));
  call.output(scale, DType::kUInt8, shape_of_mx_scales(x.shape, -1));
  if (call.traces()) return;
  call.unsupported("x", outer_scale.numel() * kOuterBlock > int64_t{1} << 33,
                   "with more than 2^33 values");
  BlockQuant quant = mx_along(x, x.rank() - 1, kMxBlock, format, y, scale);
  quant.outer_scales = outer_scale.as<float>();
  call.launch(quant);
}

void quantize_blocks(Call& call, const Tensor& x, int64_t height, int64_t width, const Codec& codec,
                     float target, Tensor& y, Tensor& scale) {
  declare_codes(call, x, codec, y);
  const Size strips = blocks_in(x.shape[-2], height), across = blocks_in(x.shape[-1], width);
  call.output(scale, DType::kFloat32, x.shape.before(-2) + Shape{strips, across});
  if (call.traces()) return;
  call.launch(BlockQuant{.blocks = {x.shape.before(-2).numel(), x.shape[-2], x.shape[-1], height,
                                    width, strips, across},
                         .codec = codec,
                         .scale = BlockQuant::Scale::kRatio,
                         .target = target,
                         .dtype = x.dtype,
                         .x = x.data,
                         .y = y.as<uint8_t>(),
                         .scales = scale.as<float>()});
}

void encode_tensor(Call& call, const Tensor& x, const Tensor& scale, const Codec& codec,
                   Tensor& y) {
  constexpr int64_t kPiece = 256;  // Any would do.
  declare_codes(call, x, codec, y);
  if (call.traces()) return;
  call.launch(BlockQuant{
      .blocks = {.columns = x.numel(), .width = kPiece, .across = blocks_in(x.numel(), kPiece)},
      .codec = codec,
      .scale = BlockQuant::Scale::kGiven,
      .dtype = x.dtype,
      .x = x.data,
      .y = y.as<uint8_t>(),
      .scales = scale.as<float>()});
}

}  // namespace anynpu::ops
