#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/activation/swiglu.h"
#include "torch/npu_ops/define.h"
#include "torch/npu_ops/fused/fused.h"

namespace anynpu::backend::fused {
namespace {

constexpr double kFastGeluSlope = 1.702;

Tensor swiglu(const Tensor& self, int64_t dim) {
  TorchCall call("npu_swiglu", "self", self);
  ops::Tensor y;
  ops::swiglu(call, call.input("self", self), dim, y);
  return call.result(y);
}

Tensor swiglu_backward(const Tensor& grad, const Tensor& self, int64_t dim) {
  TorchCall call("npu_swiglu_backward", "grad_output", grad);
  ops::Tensor dx;
  ops::swiglu_grad(call, call.input("grad_output", grad), call.input("self", self), dim, dx);
  return call.result(dx);
}

// The checked input of geglu, in both directions.
struct GegluInput {
  GegluInput(Composition& call, const Tensor& self, int64_t dim, int64_t approximate,
             bool activate_left)
      : form(approximate == 0 ? "none" : "tanh") {
    call.check(approximate == 0 || approximate == 1,
               "approximate must be 0 (erf) or 1 (tanh), got ", approximate);
    const Tensor x = self.contiguous();
    ops::check_halves(call, call.input("self", x), dim);
    const int64_t half = x.size(dim) / 2;
    activated = x.narrow(dim, activate_left ? 0 : half, half);
    linear = x.narrow(dim, activate_left ? half : 0, half);
  }

  std::string_view form;
  Tensor activated;
  Tensor linear;
};

Tensors2 geglu(const Tensor& self, int64_t dim, int64_t approximate, bool activate_left) {
  Composition call("npu_geglu", "self", self);
  const GegluInput input(call, self, dim, approximate, activate_left);
  // The CPU's gelu is vectorised only for contiguous input.
  const Tensor activated = call.on_host() ? input.activated.contiguous() : input.activated;
  const Tensor gate = at::gelu(activated, input.form).contiguous();
  return {(gate * input.linear).contiguous(), gate};
}

Tensor geglu_grad(const Tensor& grad, const Tensor& self, const Tensor& gate, int64_t dim,
                  int64_t approximate, bool activate_left) {
  Composition call("npu_geglu_grad", "self", self);
  const GegluInput input(call, self, dim, approximate, activate_left);
  call.expect("grad_output", grad, {self.scalar_type()}, {input.linear.sym_sizes()});
  call.expect("gelu", gate, {self.scalar_type()}, {input.linear.sym_sizes()});
  std::array halves{grad * gate,
                    at::gelu_backward(grad * input.linear, input.activated, input.form)};
  if (activate_left) std::swap(halves[0], halves[1]);
  return at::cat(halves, dim).contiguous();
}

// The axes from `dim` on count as one, and those before it as rows.
Tensor clipped_swiglu(const Tensor& x, const MaybeTensor& group_index, int64_t dim, double alpha,
                      double limit, double bias, bool interleaved) {
  Composition call("npu_clipped_swiglu", "x", x);
  const Tensor dense = x.contiguous();
  const ops::Shape half = ops::check_halves(call, call.input("x", dense), dim);
  const c10::IntArrayRef shape(half.sizes().data(), half.sizes().size());
  call.check(limit >= 0, "limit must not be negative, got ", limit);
  const int64_t axis = c10::maybe_wrap_dim(dim, x.dim());
  const int64_t rows = c10::multiply_integers(shape.slice(0, axis));
  const int64_t width = c10::multiply_integers(shape.slice(axis));

  const Tensor pairs =
      interleaved ? dense.view({rows, width, 2}).mT() : dense.view({rows, 2, width});
  const Tensor a = pairs.select(1, 0).to(at::kFloat).clamp_max(limit);
  const Tensor b = pairs.select(1, 1).to(at::kFloat).clamp(-limit, limit);
  const Tensor y = (a * alpha).sigmoid_().mul_(a).mul_(b.add_(bias)).to(x.scalar_type());
  if (is_given(group_index)) {
    call.expect("group_index", *group_index, {at::kLong});
    call.expect_rank("group_index", *group_index, 1, 1);
    y.masked_fill_((at::arange(rows, group_index->options()) >= group_index->sum()).unsqueeze(1),
                   0);
  }
  return y.contiguous().view(shape);
}

Tensor fast_gelu(const Tensor& self) {
  const Composition call("npu_fast_gelu", "self", self);
  call.expect("self", self, kFloatTypes);
  const Tensor x = self.contiguous().to(at::kFloat);
  return (x * kFastGeluSlope).sigmoid_().mul_(x).to(self.scalar_type());
}

void expect_gradient(const Composition& call, const Tensor& grad, const Tensor& self) {
  call.expect("the input", self, kFloatTypes);
  call.expect("the gradient", grad, {self.scalar_type()}, {self.sym_sizes()});
}

// The derivative is that of silu at slope * x.
Tensor fast_gelu_backward(const Tensor& grad, const Tensor& self) {
  const Composition call("npu_fast_gelu_backward", "self", self);
  expect_gradient(call, grad, self);
  return at::silu_backward(grad.to(at::kFloat), self.to(at::kFloat) * kFastGeluSlope)
      .to(self.scalar_type())
      .contiguous();
}

// The rest are ATen's operators under other names, with ATen's gradients and fake kernels.

void check_approximate(const Composition& call, std::string_view approximate) {
  call.check(approximate == "none" || approximate == "tanh",
             "approximate must be 'none' or 'tanh', got '", approximate, "'");
}

Tensor gelu(const Tensor& self, std::string_view approximate) {
  const Composition call("npu_gelu", "self", self);
  call.expect("self", self, kFloatTypes);
  check_approximate(call, approximate);
  return at::gelu(self, approximate).contiguous();
}

Tensor gelu_backward(const Tensor& grad, const Tensor& self, std::string_view approximate) {
  const Composition call("npu_gelu_backward", "self", self);
  expect_gradient(call, grad, self);
  check_approximate(call, approximate);
  return at::gelu_backward(grad, self, approximate).contiguous();
}

Tensor silu(const Tensor& self) {
  Composition("npu_silu", "self", self).expect("self", self, kFloatTypes);
  return at::silu(self).contiguous();
}

Tensor& silu_in_place(Tensor& self) {
  Composition("npu_silu_", "self", self).expect("self", self, kFloatTypes);
  return at::silu_(self);
}

// x1 is silu(x0), which is more exact when computed again.
Tensor silu_backward(const Tensor& grad, const Tensor& x0, const Tensor& x1) {
  const Composition call("npu_silu_backward", "x0", x0);
  expect_gradient(call, grad, x0);
  call.expect("x1", x1, {x0.scalar_type()}, {x0.sym_sizes()});
  return at::silu_backward(grad, x0).contiguous();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  define(m, "npu_swiglu(Tensor self, int dim=-1) -> Tensor", TORCH_FN(swiglu));
  define(m, "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
         TORCH_FN(swiglu_backward));
  define(m,
         "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> "
         "(Tensor, Tensor)",
         TORCH_FN(geglu));
  define(m,
         "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int "
         "approximate=1, bool activate_left=False) -> Tensor",
         TORCH_FN(geglu_grad));
  define(m,
         "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float alpha=1.702, "
         "float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor",
         TORCH_FN(clipped_swiglu));
  define(m, "fast_gelu(Tensor self) -> Tensor", TORCH_FN(fast_gelu));
  define(m, "npu_fast_gelu(Tensor self) -> Tensor", TORCH_FN(fast_gelu));
  define(m, "npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor",
         TORCH_FN(fast_gelu_backward));

  m.def("npu_gelu(Tensor self, *, str approximate='none') -> Tensor", TORCH_FN(gelu));
  m.def("npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
        TORCH_FN(gelu_backward));
  m.def("npu_silu(Tensor self) -> Tensor", TORCH_FN(silu));
  m.def("npu_silu_(Tensor(a!) self) -> Tensor(a!)", TORCH_FN(silu_in_place));
  m.def("npu_silu_backward(Tensor grad_output, Tensor x0, Tensor x1) -> Tensor",
        TORCH_FN(silu_backward));
}

}  // namespace anynpu::backend::fused
