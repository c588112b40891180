// Products of floats, and one more step on their result.

#include <ATen/ops/gelu.h>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::matmul {
namespace {

Shape broadcast_product_shape(const Op& op, In x1, In x2) {
  op.check_rank(x1, 2, Shape::kMaxRank);
  op.check_rank(x2, 2, Shape::kMaxRank);
  Shape shape = (x1.rank() > x2.rank() ? x1 : x2).shape;
  for (int axis = -3; axis >= -std::min(x1.rank(), x2.rank()); --axis) {
    shape = shape.with_size(axis, x1.shape[axis] == 1 ? x2.shape[axis] : x1.shape[axis]);
  }
  op.check(x1.shape[-1] == x2.shape[-2] && x2.shape.before(-2).broadcasts_to(shape.before(-2)),
           "x1 and x2 must be [..., M, K] and [..., K, N] with batches that broadcast, got ", x1,
           " and ", x2);
  return shape.before(-2) + Shape{x1.shape[-2], x2.shape[-1]};
}

void matmul_with_epilogue(Op& op, In x1, In x2, In bias, In x3, std::string_view step, Out y) {
  op.check_tensor(x1, kFloats);
  op.check_tensor(x2, {x1.dtype});
  const Shape shape = broadcast_product_shape(op, x1, x2);
  op.check_choice("fused_op_type", step, {"", "add", "mul", "gelu_erf", "gelu_tanh"});
  if (step == "add" || step == "mul") {
    op.check_tensor(x3, {x1.dtype}, {shape});
  } else {
    op.check(!x3.present(), "there is no x3 for fused_op_type '", step, "'");
  }
  op.unsupported("bias", bias.present() && !step.empty() && step != "add",
                 "unless fused_op_type is '' or 'add'");
  op.check_optional(bias, {x1.dtype, kFloat32}, {{shape[-1]}});
  op.limit(rules::kFusedForm, ops::chip_is(k950), "it is known to run only on the 950");
  Op::result(y, x1.dtype, shape);
  if (op.traces()) return;

  y = x1->matmul(*x2);
  if (bias.present()) y->add_(*bias);
  if (step == "add") y->add_(*x3);
  if (step == "mul") y->mul_(*x3);
  if (step.starts_with("gelu")) y = at::gelu(*y, step == "gelu_erf" ? "none" : "tanh");
}

}  // namespace

const Operator kFusedMatmul({
    .schema = "npu_fused_matmul(Tensor x1, Tensor x2, *, Tensor? bias=None, Tensor? x3=None, str "
              "fused_op_type='') -> Tensor",
    .summary = "`x1 @ x2`, then `'add'` or `'mul'` with `x3`, or `'gelu_erf'` or `'gelu_tanh'`. "
               "`bias` goes only with `''` and `'add'`.",
    .examples = "half(n, 32), half(32, 16), bias=half(16), x3=half(n, 16), "
                "fused_op_type='add'\nhalf(2, n, 32), half(32, 16), fused_op_type='gelu_erf'",
    .body = matmul_with_epilogue,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::matmul
