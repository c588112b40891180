// SwiGLU between two quantised products, in float32.

#include <ATen/TensorOperators.h>

#include "ops/activation/swiglu.h"
#include "ops/quant/dynamic_quant.h"
#include "torch/npu_ops/activation/gated.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::quant {
namespace {

void dequant_swiglu_quant(Op& op, In x, In weight_scale, In activation_scale, In bias,
                          In quant_scale, In quant_offset, In group_index, bool activate_left,
                          int64_t quant_mode, MaybeInt /*dst_type*/, int64_t round_mode,
                          MaybeInt activate_dim, int64_t swiglu_mode, double clamp_limit,
                          double glu_alpha, double glu_bias, Out y, Out row_scales) {
  op.check_tensor(x, {kInt32, kFloat16, kBFloat16});
  op.check_rank(x, 2);
  const Size rows = x.shape[0], width = x.shape[1] / 2, groups = group_index.numel();
  op.check(width != 0 && x.shape[1] % 2 == 0,
           "the last axis of x must be even and not empty, got shape ", x.shape);
  op.check_between("quant_mode", quant_mode, 0, 1);
  op.check_between("swiglu_mode", swiglu_mode, 0, 2);
  const DType dtype = check_code_dtype(op, "dst_type", kInt8, kByteCodes);
  op.unsupported("round_mode", round_mode != 0, "other than 0");
  op.unsupported("activate_dim", activate_dim.value_or(1) != 1 && activate_dim != -1,
                 "but for the last axis");
  op.unsupported("quant_offset", quant_mode == 1 && quant_offset.present(), "with quant_mode 1");
  op.check(clamp_limit >= 0, "clamp_limit must not be negative, got ", clamp_limit);
  if (swiglu_mode == 0) {
    // Programs also pass the values that stand for plain SwiGLU.
    for (const auto& [name, plain] :
         {std::pair("clamp_limit", 0.0), {"glu_alpha", 1.0}, {"glu_bias", 0.0}}) {
      const Arguments& args = op.arguments();
      op.no_effect(name, args.given(name) && args[name].toDouble() != plain, "with swiglu_mode 0");
    }
  }
  op.check(groups != 0, "group_index must not be empty");
  op.check_optional(group_index, {kInt64}, {{groups}});
  const auto check_by_group = [&](In values, DTypes dtypes, Size length) {
    if (groups == 1) return op.check_optional(values, dtypes, {{1, length}, {length}, {1}});
    op.check_optional(values, dtypes, {{groups, length}, {groups}});
  };
  if (x.dtype == kInt32) {
    op.check_tensor(weight_scale, {kFloat32});
    op.check_optional(activation_scale, {kFloat32}, {{rows, 1}, {rows}});
    check_by_group(bias, {kInt32}, 2 * width);
    check_by_group(weight_scale, {kFloat32}, 2 * width);
  } else {
    for (const Arg* each : {&bias, &activation_scale})
      op.unsupported(each->name, each->present(), "with a float x");
    op.no_effect("weight_scale", "with a float x");
  }
  check_by_group(quant_scale, kFloats, width);
  check_by_group(quant_offset, kFloats, width);
  constexpr Families kChips = kA2 | kA3;
  limit_form(op, kChips, x.dtype != kInt32 || activation_scale.present(),
             "an int32 x should have an activation_scale");
  if (quant_mode == 0) limit_dtype(op, kChips, quant_scale, {kFloat32}, "with quant_mode 0");
  if (group_index.present()) {
    limit_form(op, kChips, !bias.present() && !quant_offset.present(),
               "bias and quant_offset should be None with group_index");
    limit_form(op, kChips, width <= 10496 && width % 64 == 0,
               "with group_index, half the last axis should be a multiple of 64 up to 10496, got ",
               x);
  }
  declare_codes(op, y, {rows, width}, dtype);
  Op::result(row_scales, kFloat32, {rows});
  if (op.traces()) return;

  const Tensor ends =
      group_index.present() ? group_ends(op, group_index, GroupListType::kSizes, rows) : Tensor();
  const Tensor row_groups = groups > 1 ? group_of_rows(ends, rows) : Tensor();
  // A parameter of each group, as one that broadcasts to the rows.
  const auto by_row = [&](In values) {
    if (!values.present()) return Tensor();
    return groups > 1 ? values->reshape({groups, -1}).index_select(0, row_groups)
                      : values->reshape({1, -1});
  };
  const auto in_groups = [&](const Tensor& values) {
    return ends.defined() ? without_spare_rows(values, ends) : values;
  };

  Tensor u = x.dtype == kInt32 ? (bias.present() ? *x + by_row(bias) : *x) * by_row(weight_scale)
                               : x->to(at::kFloat);
  if (activation_scale.present()) u.mul_(activation_scale->reshape({rows, 1}));
  const bool interleaved = swiglu_mode == 1;
  if (!interleaved && !activate_left) u = u.roll(int64_t{width}, 1);
  ops::Tensor gated;
  if (swiglu_mode == 0) ops::swi_glu(op, op.dense("x", u), -1, gated);
  const Tensor h = swiglu_mode == 0
                       ? op.made(gated)
                       : activation::clipped_swiglu(
                             u.contiguous(), {glu_alpha, clamp_limit, glu_bias, interleaved});
  if (quant_mode == 1) {
    if (quant_scale.present()) h.mul_(by_row(quant_scale));
    return ops::quantize_rows_to(op, op.dense("x", in_groups(h)), {}, {}, dtype, 0, y, row_scales);
  }
  const Tensor scales = quant_scale.present() ? by_row(quant_scale) : h.new_ones({1});
  y = convert_to_codes(op, in_groups(rescale(h, Scaling::kDivide, scales, by_row(quant_offset))),
                       dtype);
  row_scales = h.new_zeros({rows});
}

}  // namespace

const Operator kDequantSwigluQuant({
    .schema =
        "npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None, Tensor? "
        "activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None, Tensor? "
        "quant_offset=None, Tensor? group_index=None, bool activate_left=False, int quant_mode=0, "
        "int? dst_type=None, int? round_mode=None, int? activate_dim=None, int swiglu_mode=0, "
        "float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0) -> (Tensor, Tensor)",
    .summary = "Scales int32 sums, applies SwiGLU (to the second half unless `activate_left`), and "
               "quantises statically or by row.",
    .examples = "half(n, 32), quant_mode=1\ndata(ints(9, n, 32)), weight_scale=full(2, 32), "
                "group_index=tensor([n // 2, n // 2]), swiglu_mode=2",
    .body = dequant_swiglu_quant,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::quant
