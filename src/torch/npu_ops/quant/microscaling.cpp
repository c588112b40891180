// Quantisers to the OCP's microscaling (MX) formats, alone and after another operator.

#include <ATen/ops/constant_pad_nd.h>

#include <cmath>

#include "ops/activation/swiglu.h"
#include "ops/norm/rms_norm.h"
#include "torch/npu_ops/activation/gated.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::quant {
namespace {

constexpr int kMaxMxRank = 7;  // The scales have one more axis.

int64_t check_axis(const Op& op, std::string_view argument, In x) {
  const int64_t axis = op.arguments()[argument].toInt();
  op.check(-x.rank() <= axis && axis < x.rank(), argument, ' ', axis, " is out of range for shape ",
           x.shape);
  return axis < 0 ? axis + x.rank() : axis;
}

Arg check_mx_input(Op& op, std::string_view argument, int least_rank, DTypes dtypes = kFloats) {
  Arg x = op.tensor(argument);
  op.check_tensor(x, dtypes);
  op.check_rank(x, least_rank, kMaxMxRank);
  return x;
}

// For an operator that has yet to compute the values.
void declare_mx(const Op& op, const Shape& values, int64_t axis, const ops::MxFormat& format, Out y,
                Out scale) {
  declare_codes(op, y, values, format.codec.dtype);
  Op::result(scale, kUInt8, ops::shape_of_mx_scales(values, axis));
}

void dynamic_mx_quant(Op& op, Out y, Out scale) {
  const Arg x = check_mx_input(op, "input", 1);
  const int64_t block = op.arguments()["block_size"].toInt();
  op.check(block > 0 && block <= 1024 && block % ops::kMxBlock == 0,
           "block_size must be divisible by 32 and no greater than 1024, greater than 0, got ",
           block);
  ops::quantize_mx(op, op.dense(x), check_axis(op, "axis", x), block, check_mx_format(op), y,
                   scale);
}

void mx_with_dual_axis(Op& op, Out y1, Out scale1, Out y2, Out scale2) {
  ops::quantize_mx_twice(op, op.dense(check_mx_input(op, "input", 2)), check_mx_format(op), y1,
                         scale1, y2, scale2);
}

void block_mx_quant(Op& op, Out y, Out scale1, Out scale2) {
  ops::quantize_mx_squares(op, op.dense(check_mx_input(op, "input", 2)), check_mx_format(op), y,
                           scale1, scale2);
}

void grouped_mx_quant(Op& op, Out y, Out scale) {
  const Arg x = op.tensor("x"), group_index = op.tensor("group_index");
  op.check_rank(x, 2);
  op.check_rank(group_index, 1);
  op.check_tensor(group_index, {kInt32});
  op.check(group_index.numel() != 0, "group_index must not be empty");
  const int64_t block = op.arguments()["blocksize"].toInt();
  op.check(block == ops::kMxBlock, "blocksize must be 32, got ", block);
  const ops::MxFormat format = check_mx_format(op);
  const ops::Tensor ends =
      op.traces()
          ? op.dense(group_index)
          : op.dense("group_index", group_ends(op, group_index, GroupListType::kEnds, x.shape[0]));
  ops::quantize_mx_groups(op, op.dense(x), ends, format, y, scale);
}

void dual_level_mx_quant(Op& op, Out y, Out outer_scale, Out scale) {
  const Arg x = check_mx_input(op, "input", 1, kHalves);
  limit_not_empty(op, x);
  const ops::MxFormat format = check_mx_format(op);
  const Shape codes = ops::shape_of_codes(op, x.shape, kFloat4E2M1);
  ops::Tensor values = op.dense(x);
  if (op.traces() || (x.shape[-1] % 8 == 0 && reinterpret_cast<uintptr_t>(values.data) % 16 == 0)) {
    return ops::quantize_mx_two_levels(op, values, format, y, outer_scale, scale);
  }
  // The kernel needs aligned rows. These zeros change no scale, and add none.
  values = op.dense("input", at::constant_pad_nd(*x, {0, -int64_t{x.shape[-1]} & 7}));
  ops::Tensor padded;
  ops::quantize_mx_two_levels(op, values, format, padded, outer_scale, scale);
  Op::result(y, kUInt8, codes);
  y = op.made(padded).narrow(-1, 0, int64_t{codes[-1]});
}

// Quantises what the unfused operators would give: a result in the dtype of x.
void normalize_to_mx(Op& op, In x, const Tensor& input, Out y, Out scale, Out rstd) {
  const Arg gamma = op.tensor("gamma"), beta = op.tensor("beta");
  const double epsilon = op.arguments()["epsilon"].toDouble();
  op.check_tensor(gamma, {x.dtype, kFloat32}, {{x.shape[-1]}});
  op.check_optional(beta, {gamma.dtype}, {gamma.shape});
  op.check(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  const ops::MxFormat format = check_mx_format(op);
  declare_mx(op, x.shape, -1, format, y, scale);
  Op::result(rstd, kFloat32, x.shape.with_size(-1, 1));
  if (op.traces()) return;

  ops::Tensor normal;
  const auto widened = [&](const Tensor& values) {
    return beta.present() ? values.to(at::kFloat) : values;
  };
  ops::rms_norm(op, op.dense("x", widened(input)), op.dense("gamma", widened(*gamma)), epsilon,
                normal, rstd);
  if (beta.present()) normal = op.dense("x", op.made(normal).add_(*beta).to(input.scalar_type()));
  ops::quantize_mx(op, normal, x.rank() - 1, ops::kMxBlock, format, y, scale);
}

void rms_norm_mx_quant(Op& op, Out y, Out scale, Out rstd) {
  const Arg x = check_mx_input(op, "x", 1, kHalves);
  normalize_to_mx(op, x, *x, y, scale, rstd);
}

void add_rms_norm_mx_quant(Op& op, Out y, Out sum, Out scale, Out rstd) {
  const Arg x1 = check_mx_input(op, "x1", 1, kHalves), x2 = op.tensor("x2");
  op.check_tensor(x2, {x1.dtype}, {x1.shape});
  Op::result(sum, x1.dtype, x1.shape);
  if (!op.traces()) sum = x1->add(*x2);
  normalize_to_mx(op, x1, *sum, y, scale, rstd);
}

ops::Tensor swiglu_of(Op& op, In x, int64_t split) {
  const bool left = op.arguments()["activate_left"].toBool();
  ops::Tensor gated;
  ops::swi_glu(op, op.dense("x", left ? *x : x->roll(x->size(split) / 2, split)), split, gated);
  return gated;
}

void swiglu_mx_quant(Op& op, Out y, Out scale) {
  const Arguments& given = op.arguments();
  const Arg x = check_mx_input(op, "x", 2, kHalves), group_index = op.tensor("group_index");
  const int64_t split = check_axis(op, "activate_dim", x), axis = check_axis(op, "axis", x);
  const Shape half = ops::check_halves(op, x, split);
  const int64_t mode = given["swiglu_mode"].toInt();
  op.check_between("swiglu_mode", mode, 0, 1);
  op.check_between("group_mode", given["group_mode"].toInt(), 0, 1);
  const activation::Clipping clipping{given["glu_alpha"].toDouble(),
                                      given["clamp_limit"].toDouble(), given["glu_bias"].toDouble(),
                                      /*interleaved=*/true};
  op.check(std::isfinite(clipping.limit) && clipping.limit > 0,
           "clamp_limit should be positive finite, got ", clipping.limit);
  op.check(std::isfinite(clipping.alpha) && std::isfinite(clipping.bias),
           "glu_alpha and glu_bias should be finite, got ", clipping.alpha, " and ", clipping.bias);
  // Along the last axis no value depends on its group.
  op.check_optional(group_index, kIndices, {{group_index.numel()}});
  op.unsupported("group_index", group_index.present() && (axis != x.rank() - 1 || split != axis),
                 "unless axis and activate_dim are the last");
  const ops::MxFormat format = check_mx_format(op);
  declare_mx(op, half, axis, format, y, scale);
  if (op.traces()) return;

  ops::Tensor gated;
  if (mode == 0) {
    gated = swiglu_of(op, x, split);
  } else {
    const Tensor last = x->transpose(split, -1).contiguous();
    c10::DimVector shape(last.sizes());
    shape.back() /= 2;
    const Tensor values = activation::clipped_swiglu(last.flatten(0, -2), clipping);
    gated = op.dense("x", values.to(x->scalar_type()).view(shape).transpose(split, -1));
  }
  ops::quantize_mx(op, gated, axis, ops::kMxBlock, format, y, scale);
}

void swiglu_mx_with_dual_axis(Op& op, Out y1, Out scale1, Out y2, Out scale2) {
  const Arg x = check_mx_input(op, "x", 2, kHalves), group_index = op.tensor("group_index");
  const Shape half = ops::check_halves(op, x, -1);
  const ops::MxFormat format = check_mx_format(op);
  declare_mx(op, half, -1, format, y1, scale1);
  declare_mx(op, half, -2, format, y2, scale2);
  if (group_index.present()) {
    const Size groups = group_index.numel();
    op.check_tensor(group_index, kIndices, {{groups}});
    op.check(groups != 0, "group_index must not be empty");
    op.unsupported("group_index", x.rank() != 2, "unless x is a matrix");
    scale2.shape = {(half[0] / (2 * ops::kMxBlock)) + groups, half[1], 2};
  }
  if (op.traces()) return;

  const ops::Tensor gated = swiglu_of(op, x, -1);
  if (!group_index.present()) {
    return ops::quantize_mx_twice(op, gated, format, y1, scale1, y2, scale2);
  }
  const Tensor ends = group_ends(op, group_index, GroupListType::kEnds, half[0]);
  ops::quantize_mx(op, gated, 1, ops::kMxBlock, format, y1, scale1);
  ops::quantize_mx_groups(op, gated, op.dense("group_index", ends), format, y2, scale2);
}

void anti_mx_quant(Op& op, In x, In scale, int64_t axis, MaybeInt dst_type, MaybeInt src_type,
                   Out y) {
  const DType source = op.check_dtype_named("src_type", src_type, kFloat4E2M1, kMxElements);
  op.check_tensor(x, {ops::holder_of(source)});
  op.check_rank(x, 1, kMaxMxRank);
  op.check_between("axis", axis, -x.rank(), x.rank() - 1);
  if (axis < 0) axis += x.rank();
  const Shape shape = ops::is_float4(source) ? x.shape.with_size(-1, 2 * x.shape[-1]) : x.shape;
  op.check_tensor(scale, {kUInt8, kFloat8E8M0}, {ops::shape_of_mx_scales(shape, axis)});
  op.output(y, op.check_dtype_named("dst_type", dst_type, kBFloat16, kFloats), shape);
  if (op.traces() || shape.empty()) return;

  const int64_t before = shape.before(axis).numel(), length = shape[axis];
  const int64_t after = shape.from(axis + 1).numel(), count = 2 * scale.shape[axis];
  op.launch(ops::Dequantize{
      .blocks = after == 1 ? ops::Blocks{1, before, length, 1, ops::kMxBlock, before, count}
                           : ops::Blocks{before, length, after, ops::kMxBlock, 1, count, after},
      .codec = ops::Codec::of(source),
      .codes = op.dense("x", as_bytes(*x)).as<uint8_t>(),
      .mx_scales = op.dense("mxscale", as_bytes(*scale).movedim(-1, axis + 1)).as<uint8_t>(),
      .dtype = y.dtype,
      .y = y.data});
}

constexpr const char* kNormOptions =
    "Tensor gamma, *, Tensor? beta=None, float epsilon=1e-06, int scale_alg=0, str "
    "round_mode='rint', int dst_type=296) -> ";

}  // namespace

const Operator kDynamicMxQuant({
    .schema = "npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode='rint', int "
              "dst_type=296, int block_size=32, int? scale_alg=0, float dst_type_max=0.0, float "
              "max_low_bound=0.0) -> (Tensor, Tensor)",
    .summary =
        "float4 or float8 codes, and a [power of two](matmul-and-quantisation.md#mx-formats) "
        "for each block along `axis`.",
    .examples = "half(n, 64)\nhalf(96, n), axis=0, dst_type=torch.float8_e4m3fn, scale_alg=1",
    .body = dynamic_mx_quant,
    .chips = k950,
    .unsupported = "dst_type_max max_low_bound",
    .base_formats = kAllFamilies,
});

const Operator kMxQuantWithDualAxis({
    .schema = "npu_dynamic_mx_quant_with_dual_axis(Tensor input, *, str round_mode='rint', int "
              "dst_type=296, int scale_alg=0, float? dst_type_max=0.0) -> (Tensor, Tensor, Tensor, "
              "Tensor)",
    .summary = "`npu_dynamic_mx_quant` along the last axis, and then along the one before it.",
    .examples = "half(n, 64, 64)",
    .body = mx_with_dual_axis,
    .chips = k950,
    .unsupported = "dst_type_max",
    .base_formats = kAllFamilies,
});

const Operator kBlockMxQuant({
    .schema = "npu_dynamic_block_mx_quant(Tensor input, *, str round_mode='rint', int "
              "dst_type=296, int scale_alg=0, float dst_type_max=0.0) -> (Tensor, Tensor, Tensor)",
    .summary = "MX codes in blocks of 32 x 32, and their scales as those of the last axis and of "
               "the one before it.",
    .examples = "half(n, 64, 64)",
    .body = block_mx_quant,
    .chips = k950,
    .unsupported = "dst_type_max",
    .base_formats = kAllFamilies,
});

const Operator kGroupedMxQuant({
    .schema = "npu_grouped_dynamic_mx_quant(Tensor x, Tensor group_index, *, str "
              "round_mode='rint', int dst_type=23, int blocksize=32, int? scale_alg=0, float? "
              "dst_type_max=0.0) -> (Tensor, Tensor)",
    .summary = "MX codes in blocks along the first axis, which start anew at each of the "
               "cumulative ends in `group_index`.",
    .examples = "half(96, n), tensor([40, 96]).int()",
    .body = grouped_mx_quant,
    .chips = k950,
    .unsupported = "dst_type_max",
    .base_formats = kAllFamilies,
});

const Operator kDualLevelMxQuant({
    .schema = "npu_dynamic_dual_level_mx_quant(Tensor input, *, Tensor? smooth_scale=None, str "
              "round_mode='rint') -> (Tensor, Tensor, Tensor)",
    .summary =
        "float4 codes, a float32 scale for each 512 values of the last axis, and an MX scale "
        "for each 32.",
    .examples = "half(n, 64)",
    .body = dual_level_mx_quant,
    .chips = k950,
    .unsupported = "smooth_scale",
    .base_formats = kAllFamilies,
});

const Operator kRmsNormMxQuant({
    .schema = {"npu_rms_norm_dynamic_mx_quant(Tensor x, ", kNormOptions,
               "(Tensor, Tensor, Tensor)"},
    .summary = "`npu_dynamic_mx_quant` of `rms_norm(x) + beta`, and `rstd`, which Ascend leaves "
               "empty unless `x` requires a gradient.",
    .examples = "half(n, 64), half(64)",
    .body = rms_norm_mx_quant,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kAddRmsNormMxQuant({
    .schema = {"npu_add_rms_norm_dynamic_mx_quant(Tensor x1, Tensor x2, ", kNormOptions,
               "(Tensor, Tensor, Tensor, Tensor)"},
    .summary = "`npu_rms_norm_dynamic_mx_quant` of `x1 + x2`, which is the second result.",
    .examples = "half(n, 64), half(n, 64), full(64), beta=full(64), dst_type=torch.float8_e4m3fn",
    .body = add_rms_norm_mx_quant,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kSwigluMxQuant({
    .schema = "npu_swiglu_mx_quant(Tensor x, *, Tensor? group_index=None, int activate_dim=-1, "
              "bool activate_left=False, int swiglu_mode=0, float clamp_limit=7.0, float "
              "glu_alpha=1.702, float glu_bias=1.0, int group_mode=0, int axis=-1, int "
              "dst_type=296, str round_mode='rint', int scale_alg=0, float max_dtype_value=0.0) -> "
              "(Tensor, Tensor)",
    .summary = "`npu_dynamic_mx_quant` of SwiGLU, in the modes of `npu_dequant_swiglu_quant`. Rows "
               "beyond the groups are computed too.",
    .examples = "half(n, 128)\nhalf(n, 128), swiglu_mode=1, dst_type=torch.float8_e5m2",
    .body = swiglu_mx_quant,
    .chips = k950,
    .unsupported = "max_dtype_value",
    .base_formats = kAllFamilies,
});

const Operator kSwigluMxQuantWithDualAxis({
    .schema = "npu_swiglu_mx_quant_with_dual_axis(Tensor x, *, Tensor? group_index=None, bool "
              "activate_left=True, str round_mode='rint', int scale_alg=1, int dst_type=24, float "
              "dst_type_max=0.0) -> (Tensor, Tensor, Tensor, Tensor)",
    .summary = "`npu_dynamic_mx_quant_with_dual_axis` of SwiGLU. With `group_index`, the last two "
               "results are those of `npu_grouped_dynamic_mx_quant`.",
    .examples = "half(96, 2 * n), group_index=tensor([40, 96])",
    .body = swiglu_mx_with_dual_axis,
    .chips = k950,
    .unsupported = "dst_type_max",
    .base_formats = kAllFamilies,
});

const Operator kAntiMxQuant({
    .schema = "npu_anti_mx_quant(Tensor x, Tensor mxscale, *, int? axis=-1, int? dst_type=15, int? "
              "src_type=292) -> Tensor",
    .summary = "The way back from `npu_dynamic_mx_quant`: each code times the scale of its block.",
    .examples = "fp8(n, 64), powers(n, 1, 2)",
    .body = anti_mx_quant,
    .chips = k950,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::quant
