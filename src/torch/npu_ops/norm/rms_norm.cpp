#include "ops/norm/rms_norm.h"

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::norm {
namespace {

// Models normalise slices of one projection, such as the heads of a query.
void rms_norm(Op& op, In self, In gamma, double epsilon, Out y, Out rstd) {
  const ops::Strided x = op.strided(self, std::max(self.rank() - 1, gamma.rank()));
  ops::rms_norm_of_slice(op, x, op.dense(gamma), epsilon, y, rstd);
}

void add_rms_norm_cast(Op& op, In x1, In x2, In gamma, double epsilon, Out wide, Out y, Out rstd,
                       Out sum) {
  op.check_tensor(x1, kHalves);
  ops::add_rms_norm(op, op.dense(x1), op.dense(x2), op.dense(gamma), epsilon, y, rstd, sum);
  ops::limit_to_newer_chips(op);
  Op::result(wide, kFloat32, x1.shape);
  if (op.traces()) return;

  wide = op.made(sum).mul(op.made(rstd)).mul_(*gamma);
}

void add_rms_norm_rstd_first(Op& op, In x1, In x2, In gamma, double epsilon, Out rstd, Out y,
                             Out sum) {
  ops::add_rms_norm(op, op.dense(x1), op.dense(x2), op.dense(gamma), epsilon, y, rstd, sum);
}

void add_rms_norm_in_place(Op& op, In x1, In x2, In gamma, double epsilon, Out rstd) {
  Output y, sum;
  add_rms_norm_rstd_first(op, x1, x2, gamma, epsilon, rstd, y, sum);
  if (op.traces()) return;

  x1->copy_(op.made(y));
  x2->copy_(op.made(sum));
}

}  // namespace

const Operator kRmsNormGrad({
    .schema = "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> "
              "(Tensor, Tensor)",
    .summary =
        "The gradients of `self` and `gamma`. The latter is float32, and the same on every run.",
    .examples = "half(n, 32), half(n, 32), half(32), full(n, 1)",
    .body =
        +[](Op& op, In dy, In self, In gamma, In rstd, Out dx, Out dgamma) {
          ops::rms_norm_grad(op, op.dense(dy), op.dense(self), op.dense(rstd), op.dense(gamma), dx,
                             dgamma);
        },
    .sharding = {"rows", 1},
    .base_formats = k950,
});

const Operator kRmsNorm({
    .schema = "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    .summary = "`self * rstd * gamma` over the last axes, which are those of `gamma`, and `rstd` "
               "in float32.",
    .examples = "half(n, 32), half(32)",
    .body = rms_norm,
    .gradient = {.inputs = "self gamma",
                 .saves = "self gamma 1",
                 .formula =
                     [](const Saved& s) {
                       return kRmsNormGrad({s.grad(), s["self"], s["gamma"], s.result(1)});
                     }},
    .sharding = {"rows"},
    .base_formats = k950,
});

const Operator kGemmaRmsNorm({
    .schema =
        "npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    .summary = "`npu_rms_norm` with `1 + gamma`.",
    .examples = "half(n, 32), half(32)",
    .body = ops::gemma_rms_norm,
    .sharding = {"rows"},
    .base_formats = kAllFamilies,
});

const Operator kAddRmsNorm({
    .schema = "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> "
              "(Tensor, Tensor, Tensor)",
    .summary =
        "`npu_rms_norm` of `x1 + x2`, and that sum, which is rounded before it is normalised.",
    .examples = "half(n, 32), half(n, 32), half(32)",
    .body = ops::add_rms_norm,
    .sharding = {"rows"},
    .base_formats = k950,
});

const Operator kAddRmsNormCast({
    .schema = "npu_add_rms_norm_cast(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) -> "
              "(Tensor, Tensor, Tensor, Tensor)",
    .summary = "The normalised values in float32, then the results of `npu_add_rms_norm`.",
    .examples = "half(n, 32), half(n, 32), half(32)",
    .body = add_rms_norm_cast,
    .base_formats = kAllFamilies,
});

const Operator kAddRmsNormInPlace({
    .schema = "npu_add_rms_norm_v2(Tensor(a!) x1, Tensor(b!) x2, Tensor gamma, float "
              "epsilon=1e-06) -> Tensor",
    .summary = "`npu_add_rms_norm` that writes the normalised values to `x1` and the sum to `x2`, "
               "and returns `rstd`.",
    .examples = "half(n, 32), half(n, 32), half(32)",
    .body = add_rms_norm_in_place,
    .base_formats = kAllFamilies,
});

const Operator kAddRmsNormRstdFirst({
    .schema = "npu_add_rms_norm_v2_functional(Tensor x1, Tensor x2, Tensor gamma, float "
              "epsilon=1e-06) -> (Tensor, Tensor, Tensor)",
    .summary = "`npu_add_rms_norm`, with `rstd` as its first result.",
    .examples = "half(n, 32), half(n, 32), half(32)",
    .body = add_rms_norm_rstd_first,
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::norm
