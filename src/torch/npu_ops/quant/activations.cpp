// Quantisers of an activation's float32 result.

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include <cmath>

#include "ops/activation/swiglu.h"
#include "ops/quant/dynamic_quant.h"
#include "torch/npu_ops/activation/gated.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/by_group.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::quant {
namespace {

constexpr double kLeastPeak = 1e-8;

void gelu_quant(Op& op, In self, In scale, In offset, std::string_view approximate,
                std::string_view mode, MaybeInt /*dst_type*/, std::string_view /*round_mode*/,
                Out y, Out row_scales) {
  op.check_tensor(self, kFloats);
  op.check_choice("approximate", approximate, {"none", "tanh"});
  const bool dynamic = op.check_choice("quant_mode", mode, {"static", "dynamic"}) == 1;
  op.check_rank(self, dynamic ? 2 : 1, Shape::kMaxRank);
  op.check(dynamic || scale.present(), "input_scale is needed if quant_mode is static");
  for (const Arg* each : {&scale, &offset})
    op.check_optional(*each, kFloats, {{1}, {self.shape[-1]}});
  const DType dtype = check_code_dtype(op, "dst_type", kInt8, kByteCodes);
  check_byte_rounding(op, dtype);
  declare_codes(op, y, self.shape, dtype);
  if (dynamic) Op::result(row_scales, kFloat32, self.shape.before(-1));
  if (op.traces()) return;

  const Tensor values = at::gelu(self->to(at::kFloat), approximate);
  if (scale.present()) values.mul_(*scale);
  if (dynamic) {
    return ops::quantize_rows_to(op, op.dense("self", values), {}, {}, dtype, 0, y, row_scales);
  }
  y = convert_to_codes(op, offset.present() ? values.add_(*offset) : values, dtype);
}

// Returns the shape of the result.
Shape check_gated_rows(const Op& op, In x) {
  op.check_rank(x, 2, Shape::kMaxRank);
  const Shape half = ops::check_halves(op, x, -1);
  op.check(half[-1] != 0, "the last axis of x must not be empty, got shape ", x.shape);
  return half;
}

// Two to a byte, the first in its lower half.
Tensor pack_int4_pairs(const Tensor& values) {
  const Tensor codes = convert(values, kInt8).clamp_(-8, 7);
  return codes.slice(1, 1, std::nullopt, 2)
      .mul(16)
      .add_(codes.slice(1, 0, std::nullopt, 2).bitwise_and(0xF));
}

void swiglu_quant(Op& op, In x, In smooth, In offsets, In group_index, bool activate_left,
                  int64_t mode, int64_t list_type, MaybeInt /*dst_type*/, Out y, Out scale) {
  const Shape half = check_gated_rows(op, x);
  const Size width = half[-1], groups = group_index.numel();
  op.check(x.shape[-1] <= 8192, "x last dim size should not be larger than 8192, got ", x);
  op.check_between("quant_mode", mode, 0, 1);
  op.check_between("group_list_type", list_type, 0, 1);
  const bool int4 = check_code_dtype(op, "dst_type", kInt8, {kInt8, kInt4}) == kInt4;
  op.check(!int4 || width % 2 == 0, "for int4 the last axis must be a multiple of 4, got ", x);
  op.check_optional(group_index, {kInt32}, {{groups}});
  op.check(groups != 0, "group_index must not be empty");
  for (const Arg* each : {&smooth, &offsets}) {
    op.check_optional(*each, {kFloat32},
                      {{groups, width}, {groups}, {groups == 1 ? width : groups}});
  }
  op.check(mode == 1 || (smooth.present() == offsets.present() && smooth.shape == offsets.shape),
           "smooth_scales and offsets should have the same shape when quant_mode is 0, got ",
           smooth, " and ", offsets);
  Op::result(y, kInt8, int4 ? half.with_size(-1, width / 2) : half);
  Op::result(scale, kFloat32, half.before(-1));
  if (op.traces()) return;

  const int64_t rows = scale.numel();
  const Tensor ends = group_index.present()
                          ? group_ends(op, group_index, static_cast<GroupListType>(list_type), rows)
                          : Tensor();
  const auto by_row = [&](In values) {
    const Tensor table = values->reshape({groups, -1});
    return groups > 1 ? table.index_select(0, group_of_rows(ends, rows)) : table;
  };
  const Tensor halves = x->to(at::kFloat).reshape({rows, 2, width});
  const Tensor h = at::silu(halves.select(1, activate_left ? 0 : 1))
                       .mul_(halves.select(1, activate_left ? 1 : 0));
  if (smooth.present()) h.mul_(by_row(smooth));
  if (mode == 1) {
    scale = h.abs().amax(1, true).reciprocal_().mul_(int4 ? 7 : 127);
    h.mul_(*scale);
  } else {
    scale = h.new_zeros({rows, 1});
    if (offsets.present()) h.add_(by_row(offsets));
  }
  y = int4 ? pack_int4_pairs(h) : convert(h, kInt8);
  if (!ends.defined()) return;
  for (const Output* each : {&y, &scale}) without_spare_rows(**each, ends);
}

// SwiGLU of clamped halves, with a weight for each row and groups of rows that go by their sizes.
struct WeightedSwiglu {
  explicit WeightedSwiglu(Op& op)
      : x(op.tensor("x")),
        weight(op.tensor("weight")),
        sizes(op.tensor("group_index")),
        half(check_gated_rows(op, x)),
        limit(op.arguments()["clamp_limit"].toDouble()) {
    op.check_optional(weight, kFloats, {half.with_size(-1, 1), half.before(-1)});
    op.check_optional(sizes, {kInt64}, {{sizes.numel()}});
    op.check(sizes.numel() != 0, "group_index must not be empty");
    if (!(limit > 0)) limit = INFINITY;
  }

  int64_t rows() const { return half.before(-1).numel(); }
  Tensor as_rows(In tensor) const { return tensor->reshape({rows(), tensor->size(-1)}); }
  Tensor weighted(const Tensor& values) const {
    return weight.present() ? values.mul(weight->reshape({rows(), 1})) : values;
  }
  Tensor ends(Op& op) const {
    return sizes.present() ? group_ends(op, sizes, GroupListType::kSizes, rows())
                           : x->new_full({1}, rows(), at::kInt);
  }

  Arg x, weight, sizes;
  Shape half;
  double limit;
};

void swiglu_group_quant(Op& op, Out y, Out scale, Out origin) {
  const WeightedSwiglu swiglu(op);
  const Arguments& given = op.arguments();
  const int64_t mode = given["quant_mode"].toInt();
  op.unsupported("quant_mode", mode == 2, "with the value 2, whose formula is not published");
  op.check(mode == 3, "quant_mode must be 2 or 3, got ", mode);
  const Size groups = swiglu.sizes.numel();
  op.check_optional(op.tensor("scale"), {kFloat32}, {{groups}});
  const float target = check_target(op, kHiFloat8);
  const bool gives_origin = given["output_origin"].toBool();
  declare_codes(op, y, swiglu.half, kHiFloat8);
  Op::result(scale, kFloat32, {groups});
  Op::result(origin, swiglu.x.dtype, gives_origin ? swiglu.half : Shape{0});
  if (op.traces()) return;

  const Tensor ends = swiglu.ends(op), row_groups = group_of_rows(ends, swiglu.rows());
  const Tensor h = swiglu.weighted(activation::clipped_swiglu(
      swiglu.as_rows(swiglu.x).contiguous(), {1, swiglu.limit, 0, /*interleaved=*/false}));
  if (gives_origin) origin = h.to(swiglu.x->scalar_type(), false, /*copy=*/true);
  scale = peaks_of_groups(without_spare_rows(h, ends), row_groups, groups)
              .clamp_min_(kLeastPeak)
              .div_(h.new_full({1}, target));
  y = convert_to_codes(op, h.div_(scale->index_select(0, row_groups).unsqueeze(1)), kHiFloat8);
}

void swiglu_group_quant_grad(Op& op, Out dx, Out dweight) {
  const WeightedSwiglu swiglu(op);
  const auto& [x, weight, sizes, half, limit] = swiglu;
  const Arg grad = op.tensor("grad_y"), origin = op.tensor("y_origin");
  op.check_tensor(grad, kFloats, {half});
  op.check_optional(origin, kFloats, {half});
  op.check(origin.present() || !weight.present(), "y_origin is needed with weight");
  Op::result(dx, x.dtype, x.shape);
  if (weight.present()) Op::result(dweight, weight.dtype, weight.shape);
  Op::or_empty(dweight, kFloat32);
  if (op.traces()) return;

  const Tensor ends = swiglu.ends(op), dy = swiglu.as_rows(grad).to(at::kFloat);
  if (weight.present()) {
    dweight = without_spare_rows(dy.mul(swiglu.as_rows(origin)).sum(1, true), ends);
  }
  const Tensor halves = x->to(at::kFloat).reshape({swiglu.rows(), 2, half[-1]});
  const Tensor a = halves.select(1, 0).clamp_max(limit);
  const Tensor b = halves.select(1, 1).clamp(-limit, limit);
  const Tensor dh = swiglu.weighted(dy), both = halves.new_empty(halves.sizes());
  both.select(1, 0).copy_(at::silu_backward(dh.mul(b), a).masked_fill_(a.ge(limit), 0));
  both.select(1, 1).copy_(at::silu(a).mul_(dh).masked_fill_(b.abs().ge(limit), 0));
  dx = without_spare_rows(both.flatten(1), ends);
}

}  // namespace

const Operator kGeluQuant({
    .schema = "npu_gelu_quant(Tensor self, *, Tensor? input_scale=None, Tensor? input_offset=None, "
              "str approximate='none', str quant_mode='dynamic', int? dst_type=None, str "
              "round_mode='rint') -> (Tensor, Tensor)",
    .summary = "`npu_dynamic_quant` of `gelu(self) * input_scale`. The static mode adds "
               "`input_offset` instead, and its second result is None.",
    .examples = "half(n, 32), input_scale=half(32)\nhalf(n, 32), input_scale=full(1) * 9, "
                "input_offset=full(1), quant_mode='static'",
    .body = gelu_quant,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kSwigluQuant({
    .schema = "npu_swiglu_quant(Tensor x, *, Tensor? smooth_scales=None, Tensor? offsets=None, "
              "Tensor? group_index=None, bool activate_left=False, int quant_mode=0, int "
              "group_list_type=0, ScalarType? dst_type=None) -> (Tensor, Tensor)",
    .summary = "SwiGLU times each group's `smooth_scales`, as int8 or two int4 to a byte. Mode 0 "
               "adds `offsets`. Mode 1 returns what it multiplied each row by: the reciprocal of "
               "the scale of `npu_dynamic_quant`.",
    .examples = "half(n, 32), smooth_scales=full(2, 16), group_index=tensor([n // 2, n]).int(), "
                "quant_mode=1",
    .body = swiglu_quant,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

const Operator kSwigluGroupQuant({
    .schema = "npu_swiglu_group_quant(Tensor x, *, Tensor? weight=None, Tensor? group_index=None, "
              "Tensor? scale=None, int dst_type=291, int quant_mode=0, int block_size=0, bool "
              "round_scale=False, float clamp_limit=-1.0, float dst_type_max=15.0, bool "
              "output_origin=False) -> (Tensor, Tensor, Tensor)",
    .summary =
        "With `quant_mode=3`: SwiGLU times each row's `weight` as HiFloat8, a scale for each "
        "of the sizes in `group_index`, and if asked the values before they were quantised. "
        "As upstream, the mode alone chooses the dtype.",
    .examples = "half(n, 32), weight=full(n, 1), group_index=tensor([n // 2, n // 2]), "
                "quant_mode=3, clamp_limit=1.0",
    .body = swiglu_group_quant,
    .chips = k950,
    .unsupported = "block_size round_scale",
    .hints = "dst_type",
    .base_formats = kAllFamilies,
});

const Operator kSwigluGroupQuantGrad({
    .schema = "npu_swiglu_group_quant_backward(Tensor grad_y, Tensor x, *, Tensor? weight=None, "
              "Tensor? y_origin=None, Tensor? group_index=None, float clamp_limit=0.0) -> (Tensor, "
              "Tensor)",
    .summary = "The gradient of `x`, and for `weight` each row's sum of `grad_y * y_origin`. "
               "Autograd does not call it, since codes carry no gradient.",
    .examples = "half(n, 16), half(n, 32), weight=full(n, 1), y_origin=half(n, 16), "
                "group_index=tensor([n // 2]), clamp_limit=1.0",
    .body = swiglu_group_quant_grad,
    .chips = k950,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::quant
