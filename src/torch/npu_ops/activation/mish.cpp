#include <ATen/ops/mish.h>
#include <ATen/ops/mish_backward.h>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::activation {
namespace {

void mish(Op& op, In self, Out y) {
  op.check_tensor(self, kFloats);
  ops::limit_to_dtypes(op, self, {kFloat32, kFloat16});
  y = at::mish(self->contiguous());
}

void mish_grad(Op& op, In grad, In input, Out dx) {
  op.check_tensor(input, kFloats);
  op.check_tensor(grad, {input.dtype}, {input.shape});
  Op::result(dx, input.dtype, input.shape);
  if (!op.traces()) dx = at::mish_backward(*grad, *input);
}

}  // namespace

const Operator kMish({
    .schema = "npu_mish(Tensor self) -> Tensor",
    .summary = "`x * tanh(softplus(x))`.",
    .examples = "half(n, 4)",
    .body = mish,
    .form = Form::kComposite,
    .deprecated = "torch.nn.functional.mish",
});

const Operator kMishGrad({
    .schema = "npu_mish_backward(Tensor grad, Tensor input) -> Tensor",
    .summary = "The gradient of `self`.",
    .examples = "half(n, 4), half(n, 4)",
    .body = mish_grad,
});

}  // namespace anynpu::backend::activation
