// Products of integers, with another step after them.

#include "torch/device/formats.h"
#include "torch/npu_ops/matmul/layer.h"
#include "torch/npu_ops/matmul/quantized.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {
namespace {

// The bias is int32, which adds to the sums, or else floats, which add to the scaled sums.
Tensor scaled_sums(const Tensor& sums, In column_scale, In row_scale, In bias) {
  const bool adds_first = bias.dtype == kInt32;
  const Tensor y = (adds_first ? sums.add(*bias) : sums).mul(column_scale->to(at::kFloat));
  if (row_scale.present()) y.mul_(row_scale->unsqueeze(1));
  return bias.present() && !adds_first ? y.add_(*bias) : y;
}

void dequant_bias(Op& op, In x, In weight_scale, In activation_scale, In bias, MaybeInt dtype,
                  Out y) {
  op.check_tensor(x, {kInt32});
  op.check_rank(x, 2);
  op.check_tensor(weight_scale, {kFloat32, kBFloat16}, {{x.shape[1]}});
  op.check_optional(activation_scale, {kFloat32}, {{x.shape[0]}});
  op.check_optional(bias, {kInt32, kFloat32, kFloat16, kBFloat16}, {{x.shape[1]}});
  Op::result(y, op.check_dtype_named("output_dtype", dtype, kFloat16, kHalves), x.shape);
  if (!op.traces()) y = scaled_sums(*x, weight_scale, activation_scale, bias);
}

void quant_matmul_gelu(Op& op, In x1, In x2, In x1_scale, In x2_scale, In bias,
                       std::string_view approximate, Out y) {
  op.check_tensor(x1, {kInt8, kInt32});
  op.check_tensor(x2, {x1.dtype});
  for (const Arg* each : {&x1, &x2}) {
    op.check_rank(*each, 2, 6);
    limit_not_empty(op, *each);
  }
  op.check(approximate == "gelu_tanh" || approximate == "gelu_erf",
           "approximate must be 'gelu_tanh' or 'gelu_erf', but got: ", approximate);
  const bool int4 = x1.dtype == kInt32;
  const Size m = x1.shape[-2], n = check_weight(op, x2, x1.shape[-1] * (int4 ? kInt4PerWord : 1));
  const Shape batch = broadcast_batches(op, x1, x2);
  op.check_tensor(x1_scale, {kFloat32}, {{m}});
  op.check_tensor(x2_scale, {kFloat32, kBFloat16}, {{1}, {n}});
  op.check_optional(bias, {kInt32, kFloat32, kFloat16, kBFloat16},
                    {bias.rank() == 3 && batch.rank() == 1 ? Shape{batch[0], 1, n} : Shape{n}});
  if (int4) limit_dtype(op, kA2 | kA3, bias, {kInt32}, "with int4");
  const bool brain = x2_scale.dtype == kBFloat16 || bias.dtype == kBFloat16;
  Op::result(y, brain ? kBFloat16 : kFloat16, batch + Shape{m, n});
  if (op.traces()) return;

  const Tensor sums = kQuantMatmul({*x1, *x2, *x2_scale, {}, {}, {}, at::kInt})[0];
  y = activate(approximate == "gelu_erf" ? Activation::kGelu : Activation::kTanhGelu,
               scaled_sums(sums, x2_scale, x1_scale, bias));
}

void quant_matmul_reduce_sum(Op& op, In x1, In x2, In x1_scale, In x2_scale, Out y) {
  op.check_tensor(x1, {kInt8});
  op.check_rank(x1, 3);
  op.check_rank(x2, 3);
  const Size items = x1.shape[0], m = x1.shape[1], n = x2.shape[2];
  op.check_tensor(x2, {kInt8}, {{items, x1.shape[2], n}});
  op.check_tensor(x1_scale, {kFloat32}, {{items, m}});
  op.check_tensor(x2_scale, {kBFloat16, kFloat32}, {{n}});
  limit_dtype(op, kA2 | kA3, x2_scale, {kBFloat16});
  limit_not_empty(op, x1);
  op.limit(rules::kWeightFormat, op.traces() || is_fractal_nz(format_of(*x2)),
           "only support x2's format is nz");
  Op::result(y, kBFloat16, {m, n});
  if (op.traces()) return;

  y = x1_scale->new_zeros({m, n});
  for (int64_t i = 0; i < items; ++i) {
    y->addcmul_(Layer{(*x2)[i]}.apply((*x1)[i], kInt32), (*x1_scale)[i].unsqueeze(1));
  }
  y->mul_(*x2_scale);
}

}  // namespace

const Operator kDequantBias({
    .schema = "npu_dequant_bias(Tensor x, Tensor weight_scale, Tensor? activation_scale, Tensor? "
              "bias, *, ScalarType? output_dtype=None) -> Tensor",
    .summary = "`(x + int32 bias) * weight_scale * activation_scale + float bias`, for the int32 "
               "sums of a product.",
    .examples = "data(ints(99, n, 16)), full(16), full(n), half(16)",
    .body = dequant_bias,
    .chips = kFromA2,
});

const Operator kQuantMatmulGelu({
    .schema = "npu_quant_matmul_gelu(Tensor x1, Tensor x2, Tensor x1_scale, Tensor x2_scale, *, "
              "Tensor? bias=None, str? approximate='gelu_erf') -> Tensor",
    .summary = "`gelu` of `npu_quant_matmul`, for int8 or int4. It is bfloat16 if `x2_scale` or "
               "`bias` is, and else float16.",
    .examples = "int8(n, 32), int8(32, 16), full(n), full(16) / 99, bias=full(16)",
    .body = quant_matmul_gelu,
    .chips = kFromA2,
});

const Operator kQuantMatmulReduceSum({
    .schema = "npu_quant_matmul_reduce_sum(Tensor x1, Tensor x2, *, Tensor? x1_scale=None, Tensor? "
              "x2_scale=None) -> Tensor",
    .summary = "The sum of `(x1[i] @ x2[i]) * x1_scale[i] * x2_scale` over `i`, in bfloat16. `x2` "
               "must be in the format FRACTAL_NZ.",
    .examples =
        "int8(2, n, 32), int8(2, 32, 16), x1_scale=full(2, n), x2_scale=full(16).bfloat16()",
    .body = quant_matmul_reduce_sum,
    .chips = kFromA2,
});

}  // namespace anynpu::backend::matmul
