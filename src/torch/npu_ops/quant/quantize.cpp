// Quantising by scales that the caller gives, and back.

#include "ops/index/checks.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend::quant {
namespace {

Shape check_packable(const Op& op, In values) {
  op.check(values.rank() > 0 && values.shape[-1] % kInt4PerWord == 0, "the last axis of ",
           values.name, " must be a multiple of 8 to be packed as int4, got shape ", values.shape);
  return values.shape.with_size(-1, values.shape[-1] / kInt4PerWord);
}

void quantize_along_axis(Op& op, In self, In scales, In zero_points, int64_t dtype, int64_t axis,
                         bool div_mode, Out y) {
  op.check_tensor(self, kFloats);
  const DTypes dividing = {kInt8, kUInt8, kInt32}, multiplying = {kInt8, kInt4, kInt32};
  DType type = op.check_dtype_named("dtype", dtype, kInt8, div_mode ? dividing : multiplying);
  if (!div_mode && type == kInt32) type = kInt4;
  const Shape shape = type == kInt4 ? check_packable(op, self) : self.shape;

  op.check(div_mode || axis >= -2, "axis must be at least -2 without div_mode, got ", axis);
  if (!div_mode && axis > -2) {
    const bool by_channel = scales.numel() != 1 || zero_points.numel() != 1;
    op.no_effect(
        "axis", op.arguments().given("axis") && axis != -1 && axis != self.rank() - 1 && by_channel,
        "without div_mode, where any above -2 means the last");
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
  Op::result(y, type == kInt4 ? kInt32 : type, shape);
  if (op.traces()) return;

  const auto along_axis = [&](In values) {
    return values.present() ? values->reshape(plain(aligned(values))) : Tensor();
  };
  y = quantize(*self, div_mode ? Scaling::kDivide : Scaling::kMultiply, along_axis(scales),
               along_axis(zero_points), type);
}

void anti_quant(Op& op, In x, In scale, In offset, MaybeInt dst_dtype, MaybeInt src_dtype, Out y) {
  op.check_tensor(x, {kInt8, kInt32});
  op.check(x.rank() > 0, "x must have an axis, got a scalar");
  const bool packed = x.dtype == kInt32;
  op.check_dtype_named("src_dtype", src_dtype, packed ? kInt4 : kInt8, {packed ? kInt4 : kInt8});
  const DType type = op.check_dtype_named("dst_dtype", dst_dtype, kFloat16, kHalves);
  const Size width = x.shape[-1] * (packed ? kInt4PerWord : 1);
  op.check_tensor(scale, kFloats, {{1}, {width}});
  op.check_optional(offset, kFloats, {{1}, {width}});
  Op::result(y, type, x.shape.with_size(-1, width));
  if (!op.traces()) y = dequantize(packed ? unpack_int4(*x) : *x, *scale, *offset, at::kFloat);
}

void trans_quant_param(Op& op, In scale, In offset, int64_t round_mode, Out y) {
  op.check_tensor(scale, {kFloat32});
  op.check_rank(scale, 1, 2);
  const Size width = scale.numel() == 1 ? offset.numel() : scale.shape[-1];
  op.check_optional(offset, {kFloat32}, {{1}, {width}, scale.shape});
  op.check_between("round_mode", round_mode, 0, 1);
  Op::result(y, kInt64, scale.shape.with_size(-1, width));
  if (!op.traces()) y = pack_scale(*scale, *offset, round_mode == 1);
}

void weight_to_int4(Op& op, In weight, Out y) {
  op.check_tensor(weight, {kInt32});
  op.check_rank(weight, 2, 3);
  Op::result(y, kInt32, check_packable(op, weight));
  if (op.traces()) return;

  const ops::Tensor values = op.dense(weight);
  op.launch(
      ops::CheckRange{.count = values.numel(),
                      .values = {values.data},
                      .low = -8,
                      .bound = 8,
                      .report = op.reporter("weight must hold values from -8 to 7, got {value}")});
  y = pack_int4(*weight);
}

}  // namespace

const Operator kQuantize({
    .schema = "npu_quantize(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int "
              "axis=1, bool div_mode=True) -> Tensor",
    .summary = "`self / scales + zero_points` along an axis. With `div_mode=False` it multiplies, "
               "along one of the last two axes.",
    .examples = "half(n, 32), half(32), None, torch.qint8, -1\nhalf(n, 32), half(1), half(1), "
                "torch.quint4x2, -1, False",
    .body = quantize_along_axis,
});

const Operator kAntiQuant({
    .schema = "npu_anti_quant(Tensor x, Tensor scale, *, Tensor? offset=None, int? dst_dtype=None, "
              "int? src_dtype=None) -> Tensor",
    .summary = "`(x + offset) * scale`, of int8 or packed int4.",
    .examples = "int8(n, 32), full(32)",
    .body = anti_quant,
});

const Operator kTransQuantParam({
    .schema =
        "npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor",
    .summary = "An int64 that holds a scale's top 19 bits and a whole offset of 9 bits.",
    .examples = "full(1, 32)\nfull(1), full(32)",
    .body = trans_quant_param,
});

const Operator kWeightToInt4({
    .schema = "npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
    .summary = "Packs values from -8 to 7.",
    .examples = "int8(n, 32).int()",
    .body = weight_to_int4,
    .hints = "inner_k_tiles",
});

}  // namespace anynpu::backend::quant
