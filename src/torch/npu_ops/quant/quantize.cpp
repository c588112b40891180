// Quantising by scales that the caller gives, and back.

#include "ops/index/checks.h"
#include "torch/device/formats.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"
#include "torch/npu_ops/quant/rows.h"

namespace anynpu::backend::quant {
namespace {

bool is_nz(const Op& op, In tensor) { return !op.traces() && is_fractal_nz(format_of(*tensor)); }

// Ascend gives these results the format of their input.
void keep_nz_format(const Op& op, In input, Out y) {
  if (!is_nz(op, input)) return;
  y = y->contiguous();
  set_format(*y, format_of(*input), y->sizes());
}

void limit_quantize(const Op& op, In self, In scales, In zero_points, DType type, int64_t axis,
                    bool div_mode) {
  if (div_mode) {
    limit_dtype(op, kBefore950, scales, {kFloat32, kBFloat16}, "with div_mode");
    return limit_dtype(op, kBefore950, zero_points, {kInt8, kUInt8, kInt32, kBFloat16},
                       "with div_mode");
  }
  limit_dtype(op, kBefore950, scales, {self.dtype}, "without div_mode");
  limit_dtype(op, kBefore950, zero_points, {scales.dtype}, "without div_mode");
  limit_form(op, kBefore950, !zero_points.present() || zero_points.shape == scales.shape,
             "zero_points should have the shape of scales, got ", zero_points, " and ", scales);
  limit_form(op, k310P, type != kInt4 && axis != -2, "int4 and axis -2 are for later chips");
  limit_form(
      op, kA2 | kA3,
      !is_nz(op, self) || (self.dtype == kFloat32 && self.rank() == 3 && self.shape[1] % 256 == 0 &&
                           type == kInt4 && !zero_points.present()),
      "a FRACTAL_NZ input should be float32 [E, K, N] with K a multiple of 256, and go to "
      "int4 without zero_points, got ",
      self);
}

void quantize_along_axis(Op& op, In self, In scales, In zero_points, int64_t /*dtype*/,
                         int64_t axis, bool div_mode, Out y) {
  op.check_tensor(self, kFloats);
  const DTypes dividing = {kInt8, kUInt8, kInt32, kFloat8E4M3, kFloat8E5M2, kHiFloat8};
  const DTypes multiplying = {kInt8, kInt4, kInt32, kFloat8E4M3, kFloat8E5M2, kHiFloat8};
  DType type = check_code_dtype(op, "dtype", kInt8, div_mode ? dividing : multiplying);
  if (!div_mode && type == kInt32) type = kInt4;
  declare_codes(op, y, self.shape, type);

  op.check(div_mode || axis >= -2, "axis must be at least -2 without div_mode, got ", axis);
  if (!div_mode && axis > -2) {
    constexpr std::string_view kWhen = "without div_mode, where any above -2 means the last";
    const bool other =
        axis != -1 && axis != self.rank() - 1 && (scales.numel() != 1 || zero_points.numel() != 1);
    op.no_effect("axis", other && axis != 1, kWhen);
    // 1 is the default, so only the scales can tell whether the caller means that axis.
    if (other && axis == 1 && self.rank() > 2 && scales.numel() == self.shape[1]) {
      const bool fit_last = scales.rank() == 0 || scales.shape[-1] == self.shape[-1];
      op.no_effect("axis", !fit_last, kWhen);
      op.limit(rules::kQuantizeAxis, scales.rank() > 1, "scales ", scales.shape,
               " go along the last axis of ", self.shape, ", not along axis 1");
    }
    axis = -1;
  }
  op.check(-self.rank() <= axis && axis < self.rank(), "axis ", axis, " is out of range for shape ",
           self.shape);
  const auto aligned = [&](In values) {
    const std::vector<Size> ones(self.rank(), 1);
    return Shape(ones).with_size(axis, values.numel() == 1 ? Size(1) : self.shape[axis]);
  };
  const DTypes whole = {kInt32, kInt8, kUInt8, kBFloat16, kFloat32};
  op.check_tensor(scales, kFloats);
  op.check_optional(zero_points, div_mode ? whole : kFloats);
  for (const Arg* values : {&scales, &zero_points}) {
    op.check(values->shape == aligned(*values) ||
                 (values->rank() <= 1 && values->numel() == aligned(*values)[axis]),
             values->name, " must hold one value, or the ", self.shape[axis], " of axis ", axis,
             ", got shape ", values->shape);
  }
  limit_quantize(op, self, scales, zero_points, type, axis, div_mode);
  if (op.traces()) return;

  const auto along_axis = [&](In values) {
    return values.present() ? values->reshape(plain(aligned(values))) : Tensor();
  };
  const Scaling scaling = div_mode ? Scaling::kDivide : Scaling::kMultiply;
  const bool by_column =
      axis == -1 || axis == self.rank() - 1 ||
      (scales.numel() == 1 && (!zero_points.present() || zero_points.numel() == 1));
  if (by_column && type != kUInt8 && type != kInt32) {
    RowEncoder encoder(op, self, self.shape[-1], type, scaling);
    encoder.encode(scales, zero_points, y);
    encoder.launch();
  } else {
    y = convert_to_codes(op, rescale(*self, scaling, along_axis(scales), along_axis(zero_points)),
                         type);
  }
  if (!div_mode) keep_nz_format(op, self, y);
}

void anti_quant(Op& op, In x, In scale, In offset, MaybeInt dst_dtype, MaybeInt src_dtype, Out y) {
  op.check_tensor(x, {kInt8, kInt32, kUInt8, kFloat8E4M3, kFloat8E5M2});
  op.check(x.rank() > 0, "x must have an axis, got a scalar");
  const DType source = x.dtype == kInt32 ? kInt4 : (x.dtype == kUInt8 ? kHiFloat8 : x.dtype);
  op.check_dtype_named("src_dtype", src_dtype, source, {source});
  const DType type = op.check_dtype_named("dst_dtype", dst_dtype, kFloat16, kHalves);
  const Size width = x.shape[-1] * (source == kInt4 ? kInt4PerWord : 1);
  for (const Arg* each : {&scale, &offset}) {
    op.check_optional(*each, kFloats, {{1}, {width}});
    if (is_narrow_float(source)) op.check_optional(*each, {kFloat32});
  }
  limit_narrow_float(op, "x", source);
  limit_dtype(op, kBefore950, scale, {kFloat32, kBFloat16});
  limit_dtype(op, kBefore950, offset, {scale.dtype});
  limit_dtype(op, k310P, x, {kInt8});
  limit_form(op, kBefore950, !offset.present() || offset.shape == scale.shape,
             "offset should have the shape of scale, got ", offset, " and ", scale);
  Op::result(y, type, x.shape.with_size(-1, width));
  if (op.traces()) return;

  const Tensor values =
      source == kInt4 ? unpack_int4(*x) : (source == kInt8 ? *x : decode(op, *x, source));
  y = dequantize(values, *scale, *offset, at::kFloat);
}

void trans_quant_param(Op& op, In scale, In offset, int64_t round_mode, Out y) {
  op.check_tensor(scale, {kFloat32});
  op.check_rank(scale, 1, 2);
  const Size width = scale.numel() == 1 ? offset.numel() : scale.shape[-1];
  op.check_optional(offset, {kFloat32}, {{1}, {width}, scale.shape});
  op.check_between("round_mode", round_mode, 0, 1);
  limit_not_empty(op, scale);
  limit_form(op, kAllFamilies, !offset.present() || scale.rank() == 1 || scale.shape[0] == 1,
             "with an offset, scale should have one row, got ", scale);
  Op::result(y, kInt64, scale.shape.with_size(-1, width));
  if (!op.traces()) y = pack_scale(*scale, *offset, round_mode == 1);
}

void weight_to_int4(Op& op, In weight, Out y) {
  op.check_tensor(weight, {kInt32, kFloat32});
  op.check_rank(weight, 2, 3);
  Op::result(y, weight.dtype, ops::shape_of_codes(op, weight.shape, kInt4));
  limit_not_empty(op, weight);
  op.limit(rules::kWeightFormat, op.traces() || weight->is_contiguous(),
           "weight should be contiguous");
  if (op.traces()) return;

  if (weight.dtype == kFloat32) {
    y = convert_to_codes(op, *weight, kFloat4E2M1).flatten().view(at::kFloat).view(plain(y.shape));
    return keep_nz_format(op, weight, y);
  }
  const ops::Tensor values = op.dense(weight);
  op.launch(
      ops::CheckRange{.count = values.numel(),
                      .values = {values.data},
                      .low = -8,
                      .bound = 8,
                      .report = op.reporter("weight must hold values from -8 to 7, got {value}")});
  y = pack_int4(*weight);
  keep_nz_format(op, weight, y);
}

}  // namespace

const Operator kQuantize({
    .schema = "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int "
              "axis=1, bool div_mode=True) -> Tensor",
    .summary = "`self / scales + zero_points` along an axis. With `div_mode=False` it multiplies, "
               "along the last axis unless `axis` is -2.",
    .examples = "half(n, 32), full(32), None, torch.qint8, -1\nhalf(n, 32), half(1), half(1), "
                "torch.quint4x2, -1, False",
    .body = quantize_along_axis,
});

const Operator kAntiQuant({
    .schema = "npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, "
              "int? src_dtype=None) -> Tensor",
    .summary = "`(x + offset) * scale`, of int8, packed int4, float8, or HiFloat8 in uint8.",
    .examples = "int8(n, 32), full(32)",
    .body = anti_quant,
    .base_formats = kAllFamilies,
});

const Operator kTransQuantParam({
    .schema =
        "npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor",
    .summary = "An int64 that holds a scale's top 19 bits and a whole offset of 9 bits.",
    .examples = "full(1, 32)\nfull(1), full(32)",
    .body = trans_quant_param,
    .base_formats = kAllFamilies,
});

const Operator kWeightToInt4({
    .schema = "npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
    .summary =
        "Packs int32 values from -8 to 7, or float32 ones as float4_e2m1, eight to an element.",
    .examples = "int8(n, 32).int()",
    .body = weight_to_int4,
    .hints = "inner_k_tiles",
});

}  // namespace anynpu::backend::quant
