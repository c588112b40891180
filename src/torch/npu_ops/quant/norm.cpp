// Operators that quantise a normalised x, which they keep in float32.

#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/options.h"
#include "torch/npu_ops/quant/rows.h"

namespace anynpu::backend::quant {
namespace {

void rms_norm_quant(Op& op, In x, In gamma, In beta, In scale, In offset, double epsilon,
                    MaybeInt /*dst_dtype*/, Out y) {
  op.check_tensor(x, kFloats);
  op.check_rank(x, 1, 8);
  const Size width = x.shape[-1];
  for (const Arg* each : {&gamma, &beta}) op.check_tensor(*each, {x.dtype}, {{width}, {1, width}});
  op.check_tensor(scale, kFloats, {{1}});
  op.check_tensor(offset, {kInt8, kInt32, kFloat32, kFloat16, kBFloat16}, {{1}});
  op.check(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  const DType dtype = check_code_dtype(op, "dst_dtype", kInt8, kByteCodesAndInt4);
  limit_not_empty(op, x);
  limit_dtype(op, kBefore950, x, kHalves);
  limit_dtype(op, k310B, x, {kFloat16});
  limit_dtype(op, kBefore950, scale, {x.dtype});
  limit_dtype(op, kBefore950, offset, {kInt8});
  scale.dtype == x.dtype&& x.dtype != kFloat32
      ? limit_dtype(op, k950, offset, {kInt8, x.dtype}, "with a 16-bit scale")
      : limit_dtype(op, k950, offset, {kInt32, kFloat32}, "with a float32 scale");
  limit_form(op, k310P, width >= 32, "the last axis should hold 32 values or more, got ", x);
  declare_codes(op, y, x.shape, dtype);
  if (op.traces()) return;

  RowEncoder encoder(op, x, width, dtype, Scaling::kDivide);
  encoder.normalize(gamma, beta, epsilon);
  encoder.encode(scale, offset, y);
  encoder.launch();
}

void rms_norm_quant_v2(Op& op, In x, In gamma, In scale, In offset, In beta, double epsilon,
                       bool div_mode, MaybeInt /*dst_dtype*/, Out y, Out rstd) {
  op.check_tensor(x, kFloats);
  op.check_rank(x, 1, 8);
  const Size width = x.shape[-1];
  op.check_tensor(gamma, {x.dtype}, {{width}, {1, width}});
  op.check_optional(beta, {x.dtype}, {gamma.shape});
  op.check_tensor(scale, kFloats, {{1}, {width}});
  op.check_optional(offset, {kInt8, kInt32, kFloat32, kFloat16, kBFloat16}, {{1}, {width}});
  op.check(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  const DType dtype = check_code_dtype(op, "dst_dtype", kInt8, kByteCodesAndInt4);
  declare_codes(op, y, x.shape, dtype);
  Op::result(rstd, kFloat32, x.shape.with_size(-1, 1));
  if (op.traces()) return;

  RowEncoder encoder(op, x, width, dtype, div_mode ? Scaling::kDivide : Scaling::kMultiply);
  encoder.normalize(gamma, beta, epsilon);
  encoder.encode(scale, offset, y);
  encoder.launch();
  rstd = x->to(at::kFloat).square().mean(-1, true).add_(epsilon).rsqrt_();
}

void add_rms_norm_quant(Op& op, In x1, In x2, In gamma, In scales1, In zero_points1, In beta,
                        In scales2, In zero_points2, int64_t axis, double epsilon, bool div_mode,
                        MaybeInt /*dst_type*/, Out y1, Out y2, Out sum) {
  op.check_tensor(x1, kFloats);
  op.check_tensor(x2, {x1.dtype}, {x1.shape});
  op.check_rank(x1, 1, 8);
  op.check_rank(gamma, 1, x1.rank());
  const Shape row = x1.shape.from(-gamma.rank());
  op.check_tensor(gamma, {x1.dtype}, {row});
  op.check_optional(beta, {x1.dtype}, {row});
  op.check(axis == -1, "axis must be -1, got ", axis);
  op.check(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  const DType dtype = check_code_dtype(op, "dst_type", kInt8, kByteCodes);
  const bool brain = x1.dtype == kBFloat16;
  limit_dtype(op, kBefore950, x1, kHalves);
  limit_form(op, k310P, row.numel() >= 32, "gamma should hold 32 values or more, got ", gamma);
  for (const Arg* each : {&scales1, &scales2}) {
    op.check_optional(*each, kFloats, {row, {1}});
    limit_dtype(op, kBefore950, *each, {brain ? kBFloat16 : kFloat32}, "with this x1");
  }
  for (const Arg* each : {&zero_points1, &zero_points2}) {
    op.check_optional(*each, {kInt32, kFloat32, kFloat16, kBFloat16}, {row, {1}});
    limit_dtype(op, kBefore950, *each, {brain ? kBFloat16 : kInt32}, "with this x1");
  }
  for (const Arg* each : {&scales1, &scales2, &zero_points1, &zero_points2}) {
    limit_form(op, kBefore950, !each->present() || each->shape == row, each->name,
               " should have the shape of gamma, got ", each->shape);
  }
  if (!scales2.present()) op.no_effect("zero_points2", "without scales2");
  for (Output* each : {&y1, &y2}) declare_codes(op, *each, x1.shape, dtype);
  Op::result(sum, x1.dtype, x1.shape);
  if (op.traces()) return;

  RowEncoder encoder(op, x1, row.numel(), dtype, div_mode ? Scaling::kDivide : Scaling::kMultiply);
  encoder.add_residual(x2, sum);
  encoder.normalize(gamma, beta, epsilon);
  encoder.encode(scales1, zero_points1, y1);
  scales2.present() ? encoder.encode(scales2, zero_points2, y2) : encoder.zeros(y2);
  encoder.launch();
}

// Which of the two quantised results are wanted.
std::array<bool, 2> check_output_mask(const Op& op, const std::array<Arg, 2>& smooth) {
  const c10::IValue& mask = op.arguments()["output_mask"];
  if (!op.arguments().given("output_mask")) {
    if (!smooth[0].present()) op.no_effect("smooth_scale2", "without smooth_scale1 or output_mask");
    return {true, smooth[0].present() && smooth[1].present()};
  }
  const c10::List<bool> list = mask.toBoolList();
  op.check(list.size() == 2, "output_mask must hold 2 values, got ", list.size());
  const std::array<bool, 2> wanted{list[0], list[1]};
  op.check(wanted[0] || wanted[1], "with an output_mask, at least one of y1 and y2 must be output");
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i]) op.no_effect(smooth[i].name, "where output_mask leaves its result out");
  }
  limit_form(op, k950, !wanted[1] || (smooth[0].present() && smooth[1].present()),
             "output_mask should ask for y2 only with both smooth scales");
  return wanted;
}

void add_rms_norm_dynamic_quant(Op& op, Out y1, Out y2, Out sum, Out scale1, Out scale2) {
  const Arg x1 = op.tensor("x1"), x2 = op.tensor("x2"), gamma = op.tensor("gamma");
  const Arg beta = op.tensor("beta");
  const std::array smooth{op.tensor("smooth_scale1"), op.tensor("smooth_scale2")};
  const double epsilon = op.arguments()["epsilon"].toDouble();
  op.check_tensor(x1, kHalves);
  op.check_rank(x1, 2, 8);
  op.check_tensor(x2, {x1.dtype}, {x1.shape});
  for (const Arg* each : {&gamma, &beta, &smooth.front(), &smooth.back()}) {
    op.check_optional(*each, {x1.dtype}, {{x1.shape[-1]}});
  }
  op.check(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  limit_not_empty(op, x1);
  const DType dtype = check_code_dtype(op, "y_dtype", kInt8, kByteCodesAndInt4);
  const std::array<bool, 2> wanted = check_output_mask(op, smooth);
  const std::array codes{&y1, &y2}, scales{&scale1, &scale2};
  for (size_t i = 0; i < wanted.size(); ++i) {
    declare_codes(op, *codes[i], x1.shape, dtype);
    Op::result(*scales[i], kFloat32, wanted[i] ? x1.shape.before(-1) : Shape());
    if (!wanted[i]) codes[i]->shape = {};
  }
  Op::result(sum, x1.dtype, x1.shape);
  if (op.traces()) return;

  RowEncoder encoder(op, x1, x1.shape[-1], dtype, Scaling::kMultiply);
  encoder.add_residual(x2, sum);
  encoder.normalize(gamma, beta, epsilon);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i]) {
      encoder.encode(smooth[i], {}, *codes[i], scales[i]);
    } else {
      encoder.leave_out(*codes[i], *scales[i]);
    }
  }
  encoder.launch();
}

}  // namespace

const Operator kRmsNormQuant({
    .schema = "npu_rms_norm_quant(Tensor x, Tensor gamma, Tensor beta, Tensor scale, Tensor "
              "offset, float epsilon=1e-06, *, int? dst_dtype=None) -> Tensor",
    .summary = "Quantises `(rms_norm(x) + beta) / scale + offset`. Upstream's tests divide so; its "
               "manual multiplies.",
    .examples = "half(n, 32), half(32), half(32), (full(1) / 9).half(), int8(1)",
    .body = rms_norm_quant,
    .chips = kAllFamilies & ~k910A,
    .base_formats = kAllFamilies,
});

const Operator kRmsNormQuantV2({
    .schema = "npu_rms_norm_quant_v2(Tensor x, Tensor gamma, Tensor scale, *, Tensor? offset=None, "
              "Tensor? beta=None, float epsilon=1e-06, bool div_mode=True, int? dst_dtype=None) -> "
              "(Tensor, Tensor)",
    .summary = "`npu_rms_norm_quant`, which multiplies without `div_mode`, and `rstd`, which "
               "Ascend leaves empty unless `x` requires a gradient.",
    .examples = "half(n, 32), half(32), full(32) / 9, offset=half(1), beta=half(32)",
    .body = rms_norm_quant_v2,
    .chips = k950,
});

const Operator kAddRmsNormQuant({
    .schema = "npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1, Tensor? "
              "zero_points1, Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, "
              "*, int axis=-1, float epsilon=1e-06, bool div_mode=True, int? dst_type=None) -> "
              "(Tensor, Tensor, Tensor)",
    .summary = "Quantises `rms_norm(x1 + x2) + beta` once or twice, and also returns the sum.",
    .examples = "half(n, 32), half(n, 32), half(32), full(32) / 9, None",
    .body = add_rms_norm_quant,
    .base_formats = kAllFamilies,
});

const Operator kAddRmsNormDynamicQuant({
    .schema = "npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *, Tensor? "
              "smooth_scale1=None, Tensor? smooth_scale2=None, Tensor? beta=None, float "
              "epsilon=1e-6, bool[2]? output_mask=None, int? y_dtype=None) -> (Tensor, Tensor, "
              "Tensor, Tensor, Tensor)",
    .summary = "`npu_dynamic_quant` of `rms_norm(x1 + x2) + beta`, once or twice: the codes, the "
               "sum, then the scales. A result that is left out is a scalar 0.",
    .examples = "half(n, 32), half(n, 32), half(32)\nhalf(n, 32), half(n, 32), half(32), "
                "smooth_scale1=half(32), smooth_scale2=half(32), output_mask=[True, True]",
    .body = add_rms_norm_dynamic_quant,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::quant
