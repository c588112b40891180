// Activations in which one half of the input gates the other.

#include "torch/npu_ops/activation/gated.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "ops/activation/swiglu.h"
#include "ops/core/limits.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::activation {
namespace {

std::string_view check_form(const Op& op, int64_t approximate) {
  op.check(approximate == 0 || approximate == 1, "approximate must be 0 (erf) or 1 (tanh), got ",
           approximate);
  return approximate == 0 ? "none" : "tanh";
}

// The half that is activated, then the other.
std::array<Tensor, 2> halves_of(const Tensor& x, int64_t dim, bool activate_left) {
  const int64_t half = x.size(dim) / 2;
  return {x.narrow(dim, activate_left ? 0 : half, half),
          x.narrow(dim, activate_left ? half : 0, half)};
}

// Other operators use the kernel on empty tensors too.
void swiglu_alone(Op& op, In self, int64_t dim, Out y) {
  ops::swi_glu(op, op.dense(self), dim, y);
  ops::limit_to_nonempty(op, self);
}

void geglu(Op& op, In self, int64_t dim, int64_t approximate, bool activate_left, Out y, Out gate) {
  const std::string_view form = check_form(op, approximate);
  const Shape half = ops::check_halves(op, self, dim);
  for (Output* each : {&y, &gate}) Op::result(*each, self.dtype, half);
  if (op.traces()) return;

  const auto [activated, linear] = halves_of(self->contiguous(), dim, activate_left);
  // The CPU's gelu is vectorised only for contiguous input.
  gate = at::gelu(op.on_host() ? activated.contiguous() : activated, form);
  y = gate->mul(linear);
}

void geglu_grad(Op& op, In grad, In self, In gate, int64_t dim, int64_t approximate,
                bool activate_left, Out dx) {
  const std::string_view form = check_form(op, approximate);
  const Shape half = ops::check_halves(op, self, dim);
  op.check_tensor(grad, {self.dtype}, {half});
  op.check_tensor(gate, {self.dtype}, {half});
  Op::result(dx, self.dtype, self.shape);
  if (op.traces()) return;

  const auto [activated, linear] = halves_of(self->contiguous(), dim, activate_left);
  std::array halves{grad->mul(*gate), at::gelu_backward(grad->mul(linear), activated, form)};
  if (activate_left) std::swap(halves[0], halves[1]);
  dx = at::cat(halves, dim);
}

void gelu_mul(Op& op, In input, std::string_view approximate, Out y) {
  op.check(approximate == "none" || approximate == "tanh",
           "approximate argument must be either none or tanh, got '", approximate, "'");
  Op::result(y, input.dtype, ops::check_halves(op, input, -1));
  op.limit(rules::kFusedForm, input.rank() > 1 && input.shape[-1] <= 1024,
           "input should have more than one axis, and the last at most 1024 values, got ", input);
  if (op.traces()) return;

  const auto [activated, linear] = halves_of(*input, -1, /*activate_left=*/true);
  y = at::gelu(activated.to(at::kFloat).contiguous(), approximate).mul_(linear);
}

// The axes from `dim` on count as one, and those before it as rows.
void clipped(Op& op, In x, In group_index, int64_t dim, double alpha, double limit, double bias,
             bool interleaved, Out y) {
  const Shape half = ops::check_halves(op, x, dim);
  op.check(limit >= 0, "limit must not be negative, got ", limit);
  op.check_optional(group_index, {kInt64}, {{group_index.numel()}});
  ops::limit_to_newer_chips(op);
  op.limit(rules::kFusedForm, x.rank() > 1, "x should have more than one axis, got ", x);
  Op::result(y, x.dtype, half);
  if (op.traces()) return;

  const int64_t rows = half.before(dim).numel();
  y = clipped_swiglu(x->contiguous().view({rows, x.shape.from(dim).numel()}),
                     {alpha, limit, bias, interleaved});
  if (group_index.present())
    without_spare_rows(*y, group_ends(op, group_index, GroupListType::kSizes, rows));
}

}  // namespace

Tensor clipped_swiglu(const Tensor& x, const Clipping& clipping) {
  const auto [alpha, limit, bias, interleaved] = clipping;
  const int64_t rows = x.size(0), width = x.size(1) / 2;
  const Tensor pairs = interleaved ? x.view({rows, width, 2}).mT() : x.view({rows, 2, width});
  const Tensor a = pairs.select(1, 0).to(at::kFloat).clamp_max(limit);
  const Tensor b = pairs.select(1, 1).to(at::kFloat).clamp(-limit, limit);
  return a.mul(alpha).sigmoid_().mul_(a).mul_(b.add_(bias));
}

const Operator kSwigluGrad({
    .schema = "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    .summary = "The gradient of `self`.",
    .examples = "half(n, 16), half(n, 32)",
    .body = ops::swi_glu_grad,
    .sharding = {"gated"},
    .base_formats = kAllFamilies,
});

const Operator kSwiglu({
    .schema = "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    .summary = "`silu(a) * b`, where `a` and `b` are the first and the second half along `dim`.",
    .examples = "half(n, 32)",
    .body = swiglu_alone,
    .gradient = {.inputs = "self",
                 .saves = "self",
                 .formula =
                     [](const Saved& s) { return kSwigluGrad({s.grad(), s["self"], s["dim"]}); }},
    .sharding = {"gated"},
    .base_formats = kAllFamilies,
});

const Operator kGegluGrad({
    .schema = "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int "
              "approximate=1, bool activate_left=False) -> Tensor",
    .summary = "The gradient of `self`.",
    .examples = "half(n, 16), half(n, 32), half(n, 16)",
    .body = geglu_grad,
    .sharding = {"gated"},
    .base_formats = kAllFamilies,
});

const Operator kGeglu({
    .schema = "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> "
              "(Tensor, Tensor)",
    .summary = "`a * gelu(b)` of the two halves, and `gelu(b)`; by default in the tanh form. "
               "`activate_left` swaps the halves.",
    .examples = "half(n, 32)",
    .body = geglu,
    .gradient = {.inputs = "self",
                 .saves = "self 1",
                 .formula =
                     [](const Saved& s) {
                       return kGegluGrad({s.grad(), s["self"], s.result(1), s["dim"],
                                          s["approximate"], s["activate_left"]});
                     }},
    .sharding = {"gated"},
    .base_formats = kAllFamilies,
});

const Operator kGeluMul({
    .schema = "npu_gelu_mul(Tensor input, *, str approximate='none') -> Tensor",
    .summary = "`gelu(a) * b`, where `a` and `b` are the halves of the last axis.",
    .examples = "half(n, 32)",
    .body = gelu_mul,
    .base_formats = kAllFamilies,
});

const Operator kClippedSwiglu({
    .schema = "npu_clipped_swiglu(Tensor x, *, Tensor? group_index=None, int dim=-1, float "
              "alpha=1.702, float limit=7.0, float bias=1.0, bool interleaved=True) -> Tensor",
    .summary = "`a * sigmoid(alpha * a) * (b + bias)` of the clipped values. Rows beyond the sizes "
               "in `group_index` are zero.",
    .examples = "half(n, 32)\nhalf(n, 32), group_index=tensor([1, 2])",
    .body = clipped,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::activation
