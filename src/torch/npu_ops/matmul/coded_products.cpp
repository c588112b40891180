// The 950's further products of narrow floats.

#include "torch/device/formats.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/coded.h"
#include "torch/npu_ops/matmul/scaled_groups.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {
namespace {

using Side = Coded::Side;

// `self`, or a copy of it, plus the product.
void accumulate(Op& op, In self, bool in_place, const Shape& shape,
                c10::function_ref<Tensor()> product, Out y) {
  op.check_tensor(self, {kFloat32}, {shape});
  Op::result(y, kFloat32, shape);
  if (in_place) y = *self;
  if (!op.traces()) y = in_place ? self->add_(product()) : product().add_(*self);
}

template <bool kInPlace>
void add_quant_matmul(Op& op, Out y) {
  const Arg x1 = op.tensor("x1"), x2 = op.tensor("x2");
  const Arg scale1 = op.tensor("x1_scale"), scale2 = op.tensor("x2_scale");
  op.check_rank(x1, 2);
  op.check_rank(x2, 2);
  Coded left(op, Side::kLeft, x1, check_real_dtype(op, x1, "x1_dtype"));
  Coded right(op, Side::kRight, x2, check_real_dtype(op, x2, "x2_dtype"));
  check_depths(op, left, right);
  const auto [m, n, k] = check_group_sizes(op, op.integers("group_sizes"));
  const DType scales = check_real_dtype(op, scale2, "x2_scale_dtype");
  left.set_scale(op, scale1, check_real_dtype(op, scale1, "x1_scale_dtype"), m, k);
  right.set_scale(op, scale2, scales, n, k);
  const auto is_listed = [&](const Coded& side, In scale) {
    return scales == kFloat8E8M0
               ? side.has_blocks() && (side.dtype() == kFloat8E4M3 || side.dtype() == kFloat8E5M2)
               : side.dtype() == kHiFloat8 && scale.shape == Shape{1};
  };
  limit_form(op, k950, is_listed(left, scale1) && is_listed(right, scale2),
             "x1 and x2 should be float8 with MX scales, or hifloat8 with one scale each");
  accumulate(
      op, op.tensor("self"), kInPlace, {left.breadth(), right.breadth()},
      [&] { return multiply_coded(op, left, right); }, y);
}

template <bool kInPlace>
void add_quant_gmm(Op& op, Out y) {
  const int64_t type = op.arguments()["group_list_type"].toOptional<int64_t>().value_or(0);
  op.check_between("group_list_type", type, 0, 1);
  const ScaledGroups product(
      op, {.x = op.tensor("x1"),
           .weights = {op.tensor("x2")},
           .x_scale = op.tensor("x1_scale"),
           .scales = {op.tensor("x2_scale")},
           .group_list = op.tensor("group_list"),
           .list_type = static_cast<GroupListType>(type),
           .along_k = true,
           .dtype_names = {"x1_dtype", "x2_dtype", "x1_scale_dtype", "x2_scale_dtype"}});
  accumulate(
      op, op.tensor("self"), kInPlace, product.shape(), [&] { return product.multiply(op); }, y);
}

void dual_level_matmul(Op& op, In x1, In x2, In outer1, In outer2, In scale1, In scale2, In bias,
                       int64_t output_dtype, Out y) {
  for (const Arg* each : {&x1, &x2, &scale1, &scale2}) {
    op.check_tensor(*each, {kUInt8, kInt8, each == &x1 || each == &x2 ? kFloat4E2M1 : kFloat8E8M0});
  }
  op.check_rank(x1, 2);
  op.check_rank(x2, 2);
  const Size m = x1.shape[0], n = x2.shape[0], k = 2 * x1.shape[1];
  op.check(x2.shape[1] == x1.shape[1], "The k of x1 and x2 should be equal, got ", x1, " and ", x2);
  op.limit(rules::kWeightFormat, op.traces() || is_fractal_nz(format_of(*x2)),
           "x2 only supports NZ format");
  const Size outer = (k + (ops::kOuterBlock - 1)) / ops::kOuterBlock;
  op.check_tensor(outer1, {kFloat32}, {{m, outer}});
  op.check_tensor(outer2, {kFloat32}, {{outer, n}});
  op.check_shape(scale1, ops::shape_of_mx_scales({m, k}, 1));
  op.check_shape(scale2, ops::shape_of_mx_scales({n, k}, 1));
  op.check_optional(bias, kFloats, {{n}});
  Op::result(y, op.check_dtype_named("output_dtype", output_dtype, kBFloat16, kHalves), {m, n});
  if (op.traces()) return;

  const auto values = [&](In codes, In scale, const Tensor& outer_scale) {
    // Fresh strides, so that no matrix of one row or column looks transposed.
    const Tensor bytes = as_bytes(*codes).reshape({codes.numel()}).view(codes->sizes());
    Coded side(op, Side::kLeft, op.describe(codes.name, bytes), kFloat4E2M1);
    side.set_scale(op, scale, kFloat8E8M0);
    return side.expand(op, kFloat32)
        .mul_(outer_scale.repeat_interleave(ops::kOuterBlock, 1).narrow(1, 0, int64_t{k}));
  };
  y = Layer{values(x2, scale2, outer2->t()).t(), *bias}.apply(values(x1, scale1, *outer1),
                                                              kFloat32);
}

void transpose_quant_batchmatmul(Op& op, Out y) {
  const Arg x1 = op.tensor("x1"), x2 = op.tensor("x2");
  const Arg scale1 = op.tensor("x1_scale"), scale2 = op.tensor("x2_scale");
  op.check_rank(x1, 3);
  op.check_rank(x2, 3);
  check_order(op, "perm_x1", op.integers("perm_x1"), {1, 0, 2}, {1, 0, 2});
  const bool turned = check_order(op, "perm_x2", op.integers("perm_x2"), {0, 1, 2}, {0, 2, 1});
  check_order(op, "perm_y", op.integers("perm_y"), {1, 0, 2}, {1, 0, 2});
  const int64_t factor = op.arguments()["batch_split_factor"].toOptional<int64_t>().value_or(1);
  op.check(factor == 1, "batch_split_factor must be 1, got ", factor);
  const DType dtype1 = check_real_dtype(op, x1, "x1_dtype"),
              dtype2 = check_real_dtype(op, x2, "x2_dtype");
  op.check_dtype("x1", dtype1, {kFloat8E4M3, kFloat8E5M2, kHiFloat8});
  op.check_dtype("x2", dtype2, {kFloat8E4M3, kFloat8E5M2, kHiFloat8});
  const Size m = x1.shape[0], batch = x1.shape[1], k = x1.shape[2], n = x2.shape[turned ? 1 : 2];
  const Shape weight = turned ? Shape{batch, n, k} : Shape{batch, k, n};
  op.check_shape(x2, weight);
  const auto [group_m, group_n, group_k] = check_group_sizes(op, op.integers("group_sizes"));
  const bool mx = scale2.dtype == kFloat8E8M0;
  op.check(group_m <= 1 && group_n <= 1 && (group_k == 0 || (mx && group_k == ops::kMxBlock)),
           "group_sizes must be [1, 1, 32] for MX scales, or have zeros in their place");
  if (mx) {
    op.check_tensor(scale1, {kFloat8E8M0}, {ops::shape_of_mx_scales(x1.shape, 2)});
    op.check_shape(scale2, ops::shape_of_mx_scales(weight, turned ? 2 : 1));
    limit_form(op, k950, dtype1 == kFloat8E4M3 && dtype2 == kFloat8E4M3 && k % 64 == 0,
               "with MX scales, x1 and x2 should be float8_e4m3fn and K a multiple of 64");
  } else {
    op.check_optional(scale1, {kFloat32, kInt64}, {{m}, {1}});
    op.check_tensor(scale2, {kFloat32, kInt64}, {{n}});
    limit_form(op, k950, dtype1 == kHiFloat8 || (k == 512 && n == 128 && !turned),
               "with scales for tokens and channels, x2 should be [B, 512, 128], got ", x2);
    limit_form(op, k950, op.traces() || !is_fractal_nz(format_of(*x2)),
               "x2 should be FRACTAL_NZ only with MX scales");
  }
  const DType result = check_code_dtype(op, "dtype", kFloat16, {kFloat16, kBFloat16, kHiFloat8});
  declare_codes(op, y, {m, batch, n}, result);
  if (op.traces()) return;

  const auto swapped = [&](In tensor, int64_t a, int64_t b) {
    return op.describe(tensor.name, tensor->transpose(a, b));
  };
  const int64_t k_axis = turned ? 2 : 1;
  Coded left(op, Side::kLeft, swapped(x1, 0, 1), dtype1);
  Coded right(op, Side::kRight, swapped(x2, 1, k_axis), dtype2);
  left.set_scale(op, mx ? swapped(scale1, 0, 1) : scale1, scale1.dtype);
  right.set_scale(op, mx ? swapped(scale2, 1, k_axis) : scale2, scale2.dtype);
  y = convert_to_codes(op, multiply_coded(op, left, right).transpose(0, 1), result);
}

constexpr const char* kAddScales = "Tensor x1, Tensor x2, Tensor x2_scale, ";
#define ANYNPU_ADD_OPTIONS(result)                                                              \
  "int[]? group_sizes=None, int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None, " \
  "int? x2_scale_dtype=None) -> " result
#define ANYNPU_ADD_MATMUL(result) "*, Tensor? x1_scale=None, " ANYNPU_ADD_OPTIONS(result)
#define ANYNPU_ADD_GMM(result) \
  "Tensor group_list, *, Tensor? x1_scale=None, int? group_list_type=0, " ANYNPU_ADD_OPTIONS(result)

constexpr std::string_view kAddMatmulExample =
    "full(n, 16), fp8(64, n).t(), fp8(64, 16), powers(1, 16, 2), x1_scale=powers(1, n, "
    "2).transpose(0, 1)";
constexpr std::string_view kAddGmmExample =
    "full(2, n, 16), fp8(64, n).t(), fp8(64, 16), powers(3, 16, 2), tensor([20, 64]), "
    "x1_scale=powers(3, n, 2).transpose(0, 1)";

}  // namespace

const Operator kAddQuantMatmulInPlace({
    .schema = {"npu_add_quant_matmul_(Tensor(a!) self, ", kAddScales,
               ANYNPU_ADD_MATMUL("Tensor(a!)")},
    .summary = "Adds `npu_quant_matmul` of narrow floats to a float32 `self`.",
    .examples = kAddMatmulExample,
    .body = add_quant_matmul<true>,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kAddQuantMatmul({
    .schema = {"npu_add_quant_matmul(Tensor self, ", kAddScales, ANYNPU_ADD_MATMUL("Tensor")},
    .summary = "`npu_add_quant_matmul_` into a new tensor.",
    .examples = kAddMatmulExample,
    .body = add_quant_matmul<false>,
    .chips = k950,
    .base_formats = kAllFamilies,
});

const Operator kAddQuantGmmInPlace({
    .schema = {"npu_add_quant_gmm_(Tensor(a!) self, ", kAddScales, ANYNPU_ADD_GMM("Tensor(a!)")},
    .summary =
        "Adds `npu_grouped_matmul` of narrow floats, with groups along K, to a float32 `self`.",
    .examples = kAddGmmExample,
    .body = add_quant_gmm<true>,
    .chips = k950,
    .unsupported = "group_sizes",
    .base_formats = kAllFamilies,
});

const Operator kAddQuantGmm({
    .schema = {"npu_add_quant_gmm(Tensor self, ", kAddScales, ANYNPU_ADD_GMM("Tensor")},
    .summary = "`npu_add_quant_gmm_` into a new tensor.",
    .examples = kAddGmmExample,
    .body = add_quant_gmm<false>,
    .chips = k950,
    .unsupported = "group_sizes",
    .base_formats = kAllFamilies,
});

const Operator kDualLevelQuantMatmul({
    .schema = "npu_dual_level_quant_matmul(Tensor x1, Tensor x2, Tensor x1_level0_scale, Tensor "
              "x2_level0_scale, Tensor x1_level1_scale, Tensor x2_level1_scale, *, Tensor? "
              "bias=None, int output_dtype=15) -> Tensor",
    .summary = "`x1 @ x2.T + bias`, of two results of `npu_dynamic_dual_level_mx_quant`. "
               "`x2_level0_scale` is transposed.",
    .examples =
        "int8(n, 32), int8(16, 32), full(n, 1), full(1, 16), powers(n, 1, 2), powers(16, 1, 2)",
    .body = dual_level_matmul,
    .chips = k950,
});

const Operator kTransposeQuantBatchMatmul({
    .schema = "npu_transpose_quant_batchmatmul(Tensor x1, Tensor x2, int dtype, *, Tensor? "
              "bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int[]? group_sizes=None, "
              "int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, int? "
              "batch_split_factor=1, int? x1_dtype=None, int? x2_dtype=None) -> Tensor",
    .summary = "`[M, B, K]` by `[B, K, N]` to `[M, B, N]`, of 8-bit floats with MX scales, or with "
               "scales for tokens and channels.",
    .examples = "fp8(n, 2, 64), fp8(2, 64, 16), torch.float16, x1_scale=powers(n, 2, 1, 2), "
                "x2_scale=powers(2, 1, 16, 2)",
    .body = transpose_quant_batchmatmul,
    .chips = k950,
    .unsupported = "bias",
});

}  // namespace anynpu::backend::matmul
