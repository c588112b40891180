// Products, most of them grouped, that quantise before or after.

#include <ATen/TensorOperators.h>

#include "ops/activation/swiglu.h"
#include "ops/quant/dynamic_quant.h"
#include "torch/device/formats.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/scaled_groups.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {
namespace {

// A weight may come in the shape of its FRACTAL_NZ storage: [E, N / n, K / 16, 16, n].
Arg as_matrices(const Op& op, Arg weight) {
  if (weight.rank() != 5) return weight;
  const Shape tiles = weight.shape;
  weight.shape = {tiles[0], tiles[2] * tiles[3], tiles[1] * tiles[4]};
  // A view of a tensor in that format has its values in their logical order here.
  const bool in_order = op.traces() || is_fractal_nz(format_of(*weight));
  const Tensor values = in_order ? *weight : weight->permute({0, 2, 3, 1, 4});
  weight.value = values.contiguous().view_symint(op.sym(weight.shape));
  return weight;
}

void limit_swiglu_groups(const Op& op, const ScaledGroups::Given& given, Size n, bool tiled,
                         bool mx) {
  constexpr Families kChips = kA2 | kA3;
  In weight = given.weights[0];
  const bool int8 = weight.dtype == kInt8;
  const Size k = given.x.shape[1] * (given.x.dtype == kInt32 ? kInt4PerWord : 1);
  limit_form(op, kChips, n <= 10240 && (int8 || k < 20000),
             "N should be at most 10240, and with int4 K below 20000, got ", n, " and ", k);
  limit_form(op, kChips, !int8 || tiled || op.traces() || is_fractal_nz(format_of(*weight)),
             "an int8 weight should be in the format FRACTAL_NZ");
  limit_form(op, k950, !mx || n % 128 == 0, "with MX scales N should be a multiple of 128, got ",
             n);
  limit_form(op, kChips, given.weights.size() == 1, "weight should hold one tensor");
}

void grouped_swiglu_quant(Op& op, Out y, Out scale) {
  const auto option = [&](std::string_view name, int64_t most) {
    const int64_t value = op.arguments()[name].toOptional<int64_t>().value_or(0);
    op.check_between(name, value, 0, most);
    return value;
  };
  ScaledGroups::Given given{
      .x = op.tensor("x"),
      .weights = op.tensors("weight"),
      .x_scale = op.tensor("x_scale"),
      .scales = op.tensors("weight_scale"),
      .biases = op.tensors("weight_assist_matrix"),
      .group_list = op.tensor("group_list"),
      .list_type = static_cast<GroupListType>(option("group_list_type", 1)),
      .dtype_names = {"x_dtype", "weight_dtype", "x_scale_dtype", "weight_scale_dtype"}};
  const bool tiled = !given.weights.empty() && given.weights[0].rank() == 5;
  for (Arg& weight : given.weights) weight = as_matrices(op, weight);
  const ScaledGroups product(op, given);
  const Size rows = product.shape()[0], n = product.shape()[1];
  op.check(n % 2 == 0, "N must be even, got ", n);
  op.unsupported("weight_assist_matrix", !given.biases.empty() && !product.has_integers(),
                 "unless x is int8 and the weight int4");

  // The scales tell these modes, and Ascend wants them named too.
  const bool mx = check_real_dtype(op, given.x_scale, "x_scale_dtype") == kFloat8E8M0;
  const bool by_run = product.has_integers() && given.scales[0].rank() == given.weights[0].rank();
  const int64_t dequant_mode = option("dequant_mode", 2), quant_mode = option("quant_mode", 2);
  limit_form(op, kFromA2, dequant_mode == (mx ? 2 : int64_t{by_run}),
             "dequant_mode should be 0 with scales for channels, 1 for groups and 2 for MX, got ",
             dequant_mode);
  op.check(quant_mode == (mx ? 2 : 0), "quant_mode must be 2 with MX scales and else 0, got ",
           quant_mode);
  // 0 and int8 stand for the default.
  const MaybeInt sums = op.arguments()["dequant_dtype"].toOptional<int64_t>();
  const DType sum_dtype = sums.value_or(0) <= 1 && sums.value_or(0) >= 0
                              ? kFloat32
                              : op.check_dtype_named("dequant_dtype", sums, kFloat32, kFloats);
  limit_form(op, kA2 | kA3, sum_dtype == kFloat32, "dequant_dtype should be float32, got ",
             sum_dtype);
  const DType dtype =
      !mx && op.arguments()["quant_dtype"].toOptional<int64_t>() == 0
          ? kInt8
          : check_code_dtype(op, "quant_dtype", kInt8, mx ? kMxElements : kByteCodes);
  const Arg smooth = op.tensor("smooth_scale");
  const Size groups = given.group_list.shape[0];
  op.check_optional(smooth, {kFloat32}, {{groups, n / 2}, {groups}});
  limit_form(op, kFromA2, !smooth.present() || given.x.dtype == kInt32,
             "smooth_scale is for an int4 x");
  limit_swiglu_groups(op, given, n, tiled, mx);
  const Shape half{rows, n / 2};
  Op::result(y, mx ? dtype : ops::holder_of(dtype), ops::shape_of_codes(op, half, dtype));
  Op::result(scale, mx ? kFloat8E8M0 : kFloat32,
             mx ? ops::shape_of_mx_scales(half, 1) : Shape{rows});
  if (op.traces()) return;

  const Tensor sums_in_float = product.multiply(op).to(to_scalar_type(sum_dtype)).to(at::kFloat);
  ops::Tensor gated, codes, scales;
  ops::swi_glu(op, op.dense("x", sums_in_float), -1, gated);
  if (smooth.present() && !half.empty()) {
    const Tensor ends = group_ends(op, given.group_list, given.list_type, rows);
    op.made(gated).mul_(smooth->reshape({groups, -1}).index_select(0, group_of_rows(ends, rows)));
  }
  if (mx) {
    ops::quantize_mx(op, gated, 1, ops::kMxBlock, mx_format_of(dtype), codes, scales);
  } else {
    ops::quantize_rows_to(op, gated, {}, {}, dtype, 0, codes, scales);
  }
  y = op.made(codes).view(to_scalar_type(y.dtype));
  scale = op.made(scales).view(to_scalar_type(scale.dtype));
}

void grouped_swiglu_quant_v1(Op& op, In x, In weight, In group_list, In weight_scale, In x_scale,
                             In bias, Out y, Out scale, Out offset) {
  op.check_tensor(x, {kInt8});
  op.check(weight.rank() == 3 || weight.rank() == 5, "weight must have 3 or 5 axes, got ", weight);
  const ScaledGroups::Given given{.x = x,
                                  .weights = {as_matrices(op, weight)},
                                  .x_scale = x_scale,
                                  .scales = {weight_scale},
                                  .biases = {bias},
                                  .group_list = group_list};
  const ScaledGroups product(op, given);
  const Size rows = product.shape()[0], n = product.shape()[1];
  op.check(n % 2 == 0, "N must be even, got ", n);
  limit_swiglu_groups(op, given, n, weight.rank() == 5, /*mx=*/false);
  Op::result(y, kInt8, {rows, n / 2});
  Op::result(scale, kFloat32, {rows});
  Op::result(offset, kFloat32, {});
  if (op.traces()) return;

  ops::Tensor gated;
  ops::swi_glu(op, op.dense("x", product.multiply(op)), -1, gated);
  ops::quantize_rows(op, gated, {}, {}, /*int4=*/false, y, scale);
  offset = x_scale->new_zeros({});
}

// Rows of floats that become int8 on their way into a product.
struct RowsToQuantize {
  void check(const Op& op) const {
    op.check_tensor(x, kHalves);
    op.check_rank(x, 2);
    const bool by_token = op.check_choice("quant_mode", mode, {"pertoken", "pertensor"}) == 0;
    op.unsupported("quant_mode", !by_token && !scale.present(), "as pertensor without x_scale");
    op.check_optional(scale, {kFloat32}, {{by_token ? x.shape[0] : Size(1)}});
    op.check_optional(smooth, {x.dtype}, {{x.shape[1]}});
  }

  // The codes, and a scale for each row.
  std::pair<Tensor, Tensor> quantized(Op& op) const {
    if (scale.present()) {
      const Tensor scales = scale->expand({x->size(0)});
      return {quantize(smooth.present() ? x->to(at::kFloat) * *smooth : *x, Scaling::kDivide,
                       scales.unsqueeze(1), {}),
              scales};
    }
    ops::Tensor codes, scales;
    ops::quantize_rows(op, op.dense(x), op.dense(smooth), {}, /*int4=*/false, codes, scales);
    return {op.made(codes), op.made(scales)};
  }

  In x, scale, smooth;
  std::string_view mode;
};

void quant_dequant(Op& op, In x, In weight, In weight_scale, In x_scale, In smooth,
                   std::string_view mode, Out y) {
  const RowsToQuantize rows{x, x_scale, smooth, mode};
  rows.check(op);
  op.check_rank(weight, 2);
  const Size n = weight.shape[0];
  op.check_tensor(weight, {kInt8}, {{n, x.shape[1]}});
  op.check_tensor(weight_scale, {kFloat32, kInt64}, {{n}});
  Op::result(y, x.dtype, {x.shape[0], n});
  if (op.traces()) return;

  const auto [codes, scales] = rows.quantized(op);
  y = Layer{.weight = weight->t(), .scale = *weight_scale}.apply(codes, x.dtype,
                                                                 scales.unsqueeze(1));
}

void quant_grouped_dequant(Op& op, In x, In weight, In weight_scale, In group_list, In x_scale,
                           In smooth, std::string_view mode, Out y) {
  const RowsToQuantize rows{x, x_scale, smooth, mode};
  rows.check(op);
  op.check_rank(weight, 3);
  const Size groups = weight.shape[0], n = weight.shape[1];
  op.check_tensor(weight, {kInt8}, {{groups, n, x.shape[1]}});
  op.check_tensor(weight_scale, {kFloat32, kInt64}, {{groups, n}});
  op.check_tensor(group_list, {kInt64}, {{groups}});
  op.check(groups != 0, "group_list must not be empty");
  Op::result(y, x.dtype, {x.shape[0], n});
  if (op.traces()) return;

  const auto [codes, scales] = rows.quantized(op);
  y = multiply_groups(op, {.x = {codes},
                           .token_scales = {scales},
                           .layers = {{.weight = weight->mT(), .scale = *weight_scale}},
                           .group_count = groups,
                           .group_list = group_list,
                           .single_result = true,
                           .result = x.dtype})[0];
}

}  // namespace

const Operator kGroupedSwigluQuant({
    .schema =
        "npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale, "
        "Tensor x_scale, Tensor group_list, *, Tensor? smooth_scale=None, Tensor[]? "
        "weight_assist_matrix=None, Tensor? bias=None, int? dequant_mode=0, int? "
        "dequant_dtype=0, int? quant_mode=0, int? quant_dtype=1, int? group_list_type=0, "
        "int[]? tuning_config=None, int? x_dtype=None, int? weight_dtype=None, int? "
        "weight_scale_dtype=None, int? x_scale_dtype=None) -> (Tensor, Tensor)",
    .summary = "A quantised `npu_grouped_matmul`, `npu_swiglu`, and then `npu_dynamic_quant`, or "
               "with MX scales `npu_dynamic_mx_quant`.",
    .examples =
        "int8(n, 32), [int8(2, 1, 2, 16, 32)], [full(2, 32) / 99], full(n), tensor([n // 2, n])\n"
        "fp8(n, 64), [fp8(2, 64, 128)], [powers(2, 1, 128, 2)], powers(n, 1, 2), tensor([n "
        "// 2, n]), dequant_mode=2, quant_mode=2, quant_dtype=torch.float8_e4m3fn",
    .body = grouped_swiglu_quant,
    .chips = kFromA2,
    .unsupported = "bias",
    .hints = "tuning_config",
});

const Operator kGroupedSwigluQuantV1({
    .schema = "npu_grouped_matmul_swiglu_quant(Tensor x, Tensor weight, Tensor group_list, Tensor "
              "weight_scale, Tensor x_scale, *, Tensor? bias=None, Tensor? offset=None) -> "
              "(Tensor, Tensor, Tensor)",
    .summary = "`npu_grouped_matmul_swiglu_quant_v2` for an int8 `x`, with `bias` as its "
               "`weight_assist_matrix`. The last result is a scalar 0.",
    .examples =
        "int8(n, 32), int8(2, 1, 2, 16, 32), tensor([n // 2, n]), full(2, 32) / 99, full(n)",
    .body = grouped_swiglu_quant_v1,
    .chips = kFromA2,
    .unsupported = "offset",
});

const Operator kQuantDequant({
    .schema = "npu_quant_matmul_dequant(Tensor x, Tensor quantized_weight, Tensor weight_scale, *, "
              "Tensor? bias=None, Tensor? x_scale=None, Tensor? x_offset=None, Tensor? "
              "smooth_scale=None, str? quant_mode='pertoken') -> Tensor",
    .summary = "`npu_quant_grouped_matmul_dequant` with one `[N, K]` weight.",
    .examples = "half(n, 32), int8(16, 32), full(16)",
    .body = quant_dequant,
    .unsupported = "bias x_offset",
});

const Operator kQuantGroupedDequant({
    .schema =
        "npu_quant_grouped_matmul_dequant(Tensor x, Tensor quantized_weight, Tensor "
        "weight_scale, Tensor group_list, *, Tensor? bias=None, Tensor? x_scale=None, Tensor? "
        "x_offset=None, Tensor? smooth_scale=None, str? quant_mode='pertoken') -> Tensor",
    .summary = "Quantises `x * smooth_scale` to int8, by `x_scale` or by row, and multiplies each "
               "group of rows by its `[N, K]` weight. `group_list` holds cumulative ends.",
    .examples = "half(n, 32), int8(2, 16, 32), full(2, 16), tensor([n // 2, n])",
    .body = quant_grouped_dequant,
    .unsupported = "bias x_offset",
});

}  // namespace anynpu::backend::matmul
