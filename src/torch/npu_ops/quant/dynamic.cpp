// Quantisers that find float32 scales from the values.

#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>

#include "ops/quant/dynamic_quant.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::quant {
namespace {

void dynamic_quant(Op& op, Out y, Out scale) {
  const Arg input = op.tensor("input"), smooth_scales = op.tensor("smooth_scales");
  const Arg group_index = op.tensor("group_index");
  const std::string_view mode = op.arguments()["quant_mode"].toStringView();
  op.check_tensor(input, kFloats);
  op.check_rank(input, 2, Shape::kMaxRank);
  const DType dtype = check_code_dtype(op, "dst_type", kInt8, kByteCodesAndInt4);
  const float target = check_target(op, dtype);
  op.check_choice("quant_mode", mode, {"pertoken", "perchannel", "pertensor"});
  op.limit(rules::kDynamicQuantForm, input.dtype != kFloat32 && mode == "pertoken", "input is ",
           input.dtype, " and quant_mode is ", mode);
  limit_dtype(op, kA2 | kA3, smooth_scales, kHalves);
  if (mode == "pertoken") {
    return ops::quantize_rows_to(op, op.dense(input), op.dense(smooth_scales),
                                 op.dense(group_index), dtype, target, y, scale);
  }

  op.unsupported("group_index", group_index.present(), "unless quant_mode is pertoken");
  op.unsupported("an int4 dst_type", dtype == kInt4, "unless quant_mode is pertoken");
  const bool by_channel = mode == "perchannel";
  op.check_optional(smooth_scales, {input.dtype, kFloat32}, {{input.shape[by_channel ? -2 : -1]}});
  declare_codes(op, y, input.shape, dtype);
  Op::result(scale, kFloat32,
             by_channel ? input.shape.before(-2) + input.shape.from(-1) : Shape{1});
  if (op.traces()) return;

  Tensor rows = by_channel ? input->mT() : *input;
  if (smooth_scales.present()) rows = rows.mul(smooth_scales->to(at::kFloat));
  if (by_channel) {
    ops::Tensor codes;
    ops::quantize_rows_to(op, op.dense("input", rows), {}, {}, dtype, target, codes, scale);
    y = op.made(codes).mT();
    return;
  }
  const Tensor peak = rows.numel() > 0 ? at::linalg_vector_norm(rows, INFINITY).to(at::kFloat)
                                       : rows.new_zeros({}, at::kFloat);
  // The GPU would multiply by the reciprocal of a number.
  scale = peak.div(peak.new_full({1}, target));
  ops::encode_tensor(op, op.dense("input", rows), op.dense("scale", *scale), ops::Codec::of(dtype),
                     y);
}

void dynamic_block_quant(Op& op, Out y, Out scale) {
  const Arguments& given = op.arguments();
  const Arg x = op.tensor("x");
  op.check_rank(x, 2, 3);
  limit_dtype(op, kAllFamilies, x, kHalves);
  const DType dtype = check_code_dtype(op, "dst_type", kInt8, kByteCodes);
  check_byte_rounding(op, dtype);
  const int64_t height = given["row_block_size"].toInt(), width = given["col_block_size"].toInt();
  op.check_between("row_block_size", height, 1, INT32_MAX);
  op.check_between("col_block_size", width, 1, INT32_MAX);
  limit_form(op, kA2 | kA3, height == 1 && width == 128, "blocks should be 1 x 128, got ", height,
             " x ", width);
  ops::quantize_blocks(op, op.dense(x), height, width, ops::Codec::of(dtype),
                       check_target(op, dtype), y, scale);
}

}  // namespace

const Operator kDynamicQuant({
    .schema = "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? "
              "group_index=None, int? dst_type=None, str quant_mode='pertoken', float "
              "dst_type_max=0.0) -> (Tensor, Tensor)",
    .summary = "`input * smooth_scales` as int8, packed int4, float8 or HiFloat8, and a float32 "
               "scale for each row. A row of zeros has the scale 0, and one with a NaN has NaN.",
    .examples = "half(n, 32)\nhalf(n, 32), smooth_scales=half(2, 32), group_index=tensor([n // 2, "
                "n]).int()\nhalf(n, 32), quant_mode='perchannel'\nhalf(n, 32), dst_type=290, "
                "quant_mode='pertensor', dst_type_max=15.0",
    .body = dynamic_quant,
    .base_formats = kAllFamilies,
});

const Operator kDynamicBlockQuant({
    .schema = "npu_dynamic_block_quant(Tensor x, *, float min_scale=0.0, str round_mode='rint', "
              "int dst_type=1, int row_block_size=1, int col_block_size=128, float "
              "dst_type_max=0.0) -> (Tensor y, Tensor scale)",
    .summary = "As `npu_dynamic_quant`, with a scale for each block of the last two axes.",
    .examples = "half(n, 160)\nhalf(n, 8, 32), dst_type=torch.float8_e4m3fn, row_block_size=4",
    .body = dynamic_block_quant,
    .chips = kFromA2,
    .unsupported = "min_scale",
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::quant
