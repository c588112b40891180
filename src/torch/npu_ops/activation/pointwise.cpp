#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::activation {
namespace {

constexpr double kFastGeluSlope = 1.702;

void fast_gelu(Op& op, In self, Out y) {
  op.check_tensor(self, kFloats);
  Op::result(y, self.dtype, self.shape);
  if (op.traces()) return;

  const Tensor x = self->contiguous().to(at::kFloat);
  y = x.mul(kFastGeluSlope).sigmoid_().mul_(x);
}

void check_gradient(const Op& op, In grad, In self) {
  op.check_tensor(self, kFloats);
  op.check_tensor(grad, {self.dtype}, {self.shape});
}

// The derivative is that of silu at slope * x.
void fast_gelu_grad(Op& op, In grad, In self, Out dx) {
  check_gradient(op, grad, self);
  Op::result(dx, self.dtype, self.shape);
  if (op.traces()) return;

  dx = at::silu_backward(grad->to(at::kFloat), self->to(at::kFloat).mul(kFastGeluSlope));
}

void gelu(Op& op, In self, std::string_view approximate, Out y) {
  op.check_tensor(self, kFloats);
  op.check_choice("approximate", approximate, {"none", "tanh"});
  Op::result(y, self.dtype, self.shape);
  if (op.traces()) return;

  y = at::gelu(*self, approximate);
}

void gelu_grad(Op& op, In grad, In self, std::string_view approximate, Out dx) {
  check_gradient(op, grad, self);
  op.check_choice("approximate", approximate, {"none", "tanh"});
  Op::result(dx, self.dtype, self.shape);
  if (op.traces()) return;

  dx = at::gelu_backward(*grad, *self, approximate);
}

void silu(Op& op, In self, Out y) {
  op.check_tensor(self, kFloats);
  ops::limit_to_dtypes(op, self, {kFloat32, kFloat16});
  y = at::silu(*self).contiguous();
}

void silu_in_place(Op& op, In self, Out y) {
  op.check_tensor(self, kFloats);
  ops::limit_to_dtypes(op, self, {kFloat32, kFloat16});
  y = *self;
  at::silu_(y.value);
}

// x1 is silu(x0), which is more exact when computed again.
void silu_grad(Op& op, In grad, In x0, In x1, Out dx) {
  check_gradient(op, grad, x0);
  op.check_tensor(x1, {x0.dtype}, {x0.shape});
  dx = at::silu_backward(*grad, *x0).contiguous();
}

}  // namespace

const Operator kFastGeluGrad({
    .schema = "npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor",
    .summary = "The gradient of `self`.",
    .examples = "half(n, 32), half(n, 32)",
    .body = fast_gelu_grad,
    .sharding = {"pointwise"},
    .base_formats = k950,
});

const Operator kFastGelu({
    .schema = "npu_fast_gelu(Tensor self) -> Tensor",
    .summary = "`self * sigmoid(1.702 * self)`.",
    .examples = "half(n, 32)",
    .body = fast_gelu,
    .gradient = {.inputs = "self",
                 .saves = "self",
                 .formula = [](const Saved& s) { return kFastGeluGrad({s.grad(), s["self"]}); }},
    .sharding = {"pointwise"},
    .base_formats = k950,
});

const Operator kOldFastGelu(kFastGelu, "fast_gelu(Tensor self) -> Tensor");

const Operator kGeluGrad({
    .schema =
        "npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
    .summary = "The gradient of `self`.",
    .examples = "half(n, 32), half(n, 32)",
    .body = gelu_grad,
    .sharding = {"pointwise"},
    .base_formats = kAllFamilies,
});

const Operator kGelu({
    .schema = "npu_gelu(Tensor self, *, str approximate='none') -> Tensor",
    .summary = "PyTorch's `gelu` as it is on a CPU: exact, unless `approximate` is tanh.",
    .examples = "half(n, 32)",
    .body = gelu,
    .gradient = {.inputs = "self",
                 .saves = "self",
                 .formula =
                     [](const Saved& s) {
                       return kGeluGrad({s.grad(), s["self"], s["approximate"]});
                     }},
    .sharding = {"pointwise"},
    .base_formats = kAllFamilies,
});

const Operator kSilu({
    .schema = "npu_silu(Tensor self) -> Tensor",
    .summary = "As PyTorch's.",
    .examples = "half(n, 32)",
    .body = silu,
    .form = Form::kComposite,
    .deprecated = "torch.nn.functional.silu",
});

const Operator kSiluInPlace({
    .schema = "npu_silu_(Tensor(a!) self) -> Tensor(a!)",
    .summary = "`npu_silu` in place.",
    .examples = "half(n, 32)",
    .body = silu_in_place,
    .form = Form::kComposite,
});

const Operator kSiluGrad({
    .schema = "npu_silu_backward(Tensor grad_output, Tensor x0, Tensor x1) -> Tensor",
    .summary = "The gradient of `x0`, of which `x1` is the `silu`.",
    .examples = "half(n, 32), half(n, 32), half(n, 32)",
    .body = silu_grad,
    .form = Form::kComposite,
});

}  // namespace anynpu::backend::activation
