// Quantising after a rotation, which spreads outliers over their block.

#include "ops/quant/dynamic_quant.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::quant {
namespace {

// To `alpha` times the largest size in each MX block, if that is a fraction.
Tensor clip_blocks(const Tensor& values, const Tensor& alpha) {
  const Tensor blocks = values.view({-1, ops::kMxBlock});
  const Tensor share = alpha.where(alpha.gt(0).logical_and_(alpha.lt(1)), 1);
  const Tensor limits = blocks.abs().amax(1, true).mul_(share);
  return blocks.clamp(limits.neg(), limits).view_as(values);
}

void rotate_quant(Op& op, Out y, Out scale) {
  const Arg x = op.tensor("x"), rotation = op.tensor("rotation"), alpha = op.tensor("alpha");
  const DType dtype = check_code_dtype(op, "dst_dtype", kInt8,
                                       {kInt8, kInt4, kFloat4E2M1, kFloat8E4M3, kFloat8E5M2});
  const bool mx = is_narrow_float(dtype);
  op.check_tensor(x, kHalves);
  op.check_rank(x, mx ? 1 : 2, mx ? 7 : 2);
  op.check_rank(rotation, 2, 3);
  const Size width = x.shape[-1], block = rotation.shape[-1];
  op.check(block != 0 && width % block == 0, "the size of rotation must divide the last axis, got ",
           rotation, " and ", x);
  op.check_tensor(rotation, {x.dtype}, {{block, block}, {width / block, block, block}});
  const int64_t axis = op.arguments()["axis"].toOptional<int64_t>().value_or(-1);
  op.check(axis == -1 || axis == x.rank() - 1, "axis must be the last, got ", axis, " and ", x);
  op.check_optional(alpha, kFloats, {{1}});
  const ops::MxFormat format = check_mx_format(op, mx ? dtype : kFloat8E4M3);
  if (mx) {
    op.unsupported("alpha", alpha.present() && width % ops::kMxBlock != 0,
                   "unless the last axis is a multiple of 32");
  } else {
    for (const char* name : {"alpha", "round_mode", "scale_alg"})
      op.no_effect(name, "with int8 and int4");
  }
  limit_form(op, k950, mx && (block == 32 || block == 64 || block == 128),
             "dst_dtype should be float8 or float4, and rotation 32, 64 or 128 wide, got ", dtype,
             " and ", rotation);
  limit_form(op, kA2 | kA3,
             rotation.rank() == 2 && block >= 16 && block <= 1024 && width % 8 == 0 &&
                 width >= 128 && width <= 16000,
             "rotation should be one matrix of size 16 to 1024, and the last axis a multiple of 8 "
             "from 128 to 16000, got ",
             rotation, " and ", x);
  declare_codes(op, y, x.shape, dtype);
  Op::result(scale, mx ? kFloat8E8M0 : kFloat32,
             mx ? ops::shape_of_mx_scales(x.shape, -1) : x.shape.before(-1));
  if (op.traces()) return;

  const Tensor blocks =
      x->to(at::kFloat).reshape({x.shape.before(-1).numel(), width / block, block});
  const Tensor turn = rotation->to(at::kFloat);
  const Tensor turned =
      turn.dim() == 2 ? blocks.matmul(turn) : blocks.transpose(0, 1).bmm(turn).transpose(0, 1);
  Tensor values = turned.to(x->scalar_type()).reshape(x->sizes()).contiguous();
  if (!mx) return ops::quantize_rows_to(op, op.dense("x", values), {}, {}, dtype, 0, y, scale);
  if (alpha.present()) values = clip_blocks(values, *alpha);
  ops::Tensor powers;
  ops::quantize_mx(op, op.dense("x", values), x.rank() - 1, ops::kMxBlock, format, y, powers);
  scale = op.made(powers).view(at::kFloat8_e8m0fnu);
}

}  // namespace

const Operator kRotateQuant({
    .schema = "npu_rotate_quant(Tensor x, Tensor rotation, *, Tensor? alpha=None, int? "
              "dst_dtype=None, int? axis=-1, str? round_mode='rint', int? scale_alg=0, float? "
              "dst_type_max=0.0, bool? transpose_y=False) -> (Tensor, Tensor)",
    .summary = "Multiplies each block of the last axis by `rotation`, then applies "
               "`npu_dynamic_quant`, or for a narrow float `npu_dynamic_mx_quant`. Before that, "
               "`alpha` clips each 32 values to a share of their largest size.",
    .examples = "half(n, 128), half(32, 32)\nhalf(n, 64), half(2, 32, 32), alpha=full(1) / 2, "
                "dst_dtype=torch.float8_e4m3fn",
    .body = rotate_quant,
    .chips = kFromA2,
    .unsupported = "dst_type_max transpose_y",
});

}  // namespace anynpu::backend::quant
