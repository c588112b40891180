// A weight's gradient, added to its float32 sum.

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::matmul {
namespace {

void matmul_add_fp32(Op& op, In x, In weight, In sum) {
  op.check_tensor(x, kHalves);
  op.check_rank(x, 2);
  op.check_rank(weight, 2);
  op.check_tensor(weight, {x.dtype}, {{x.shape[0], weight.shape[1]}});
  op.check_tensor(sum, {kFloat32}, {{x.shape[1], weight.shape[1]}});
  if (op.traces()) return;

  sum->addmm_(x->t().to(at::kFloat), weight->to(at::kFloat));
}

}  // namespace

const Operator kMatmulAddFp32({
    .schema = "atb::_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
    .summary = "`C += x.T @ weight`, in float32.",
    .examples = "half(n, 32), half(n, 16), full(32, 16)",
    .body = matmul_add_fp32,
});

}  // namespace anynpu::backend::matmul
