#include <c10/core/GradMode.h>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::optim {
namespace {

using Number = const at::Scalar&;

void adam_w(Op& op, Number beta1_power, Number beta2_power, Number lr, Number weight_decay,
            Number beta1, Number beta2, Number epsilon, In grad, In max_grad_norm, bool amsgrad,
            bool maximize, InList out, Out new_var, Out new_m, Out new_v) {
  op.check_tensor(grad, kFloats);
  op.check(out.size() == 3, "out must be (var, m, v), got ", out.size(), " tensors");
  std::vector<Arg> states = out;
  if (amsgrad) states.push_back(max_grad_norm);
  for (In state : states) op.check_tensor(state, kFloats, {grad.shape});
  // The powers are those of the step before.
  const double b1 = beta1.toDouble(), b2 = beta2.toDouble();
  const double correction1 = 1 - beta1_power.toDouble() * b1;
  const double correction2 = 1 - beta2_power.toDouble() * b2;
  op.check(correction1 > 0 && correction2 > 0, "each beta times its power must be below 1, got ",
           1 - correction1, " and ", 1 - correction2);

  const at::NoGradGuard no_grad;
  Tensors wide;
  for (In state : states) wide.push_back(state->to(at::kFloat));
  const Tensor g = maximize ? -grad->to(at::kFloat) : grad->to(at::kFloat);
  const Tensor &var = wide[0], &m = wide[1], &v = wide[2];
  m.lerp_(g, 1 - b1);
  v.mul_(b2).addcmul_(g, g, 1 - b2);
  if (amsgrad) wide[3].clamp_min_(v);
  const Tensor denominator = wide.back().div(correction2).sqrt_().add_(epsilon);
  var.mul_(1 - lr.toDouble() * weight_decay.toDouble())
      .addcdiv_(m, denominator, -lr.toDouble() / correction1);
  for (size_t i = 0; i < states.size(); ++i) {
    if (!wide[i].is_same(*states[i])) states[i]->copy_(wide[i]);
  }
  std::tie(new_var, new_m, new_v) = std::tie(*out[0], *out[1], *out[2]);
}

constexpr const char* kAdamArguments =
    "(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1, Scalar "
    "beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, bool? maximize";

}  // namespace

const Operator kAdamW({
    .schema = {"npu_apply_adam_w.out", kAdamArguments,
               ", *, Tensor[] out) -> (Tensor, Tensor, Tensor)"},
    .summary = "One step, in place on `out=(var, m, v)`. The powers are `beta ** (step - 1)`, and "
               "`max_grad_norm` is AMSGrad's running maximum.",
    .examples = "0.9, 0.99, 0.1, 0.01, 0.9, 0.99, 1e-8, full(n, 4), full(n, 4), True, False, "
                "out=[full(n, 4), full(n, 4), full(n, 4)]",
    .body = adam_w,
    .form = Form::kComposite,
    .writes = "max_grad_norm out",
    .base_formats = k950,
});

const Operator kAdamWWithoutOut({
    .schema = {"npu_apply_adam_w", kAdamArguments, ") -> (Tensor, Tensor, Tensor)"},
    .body =
        +[](Op& op) {
          op.fail(ErrorCode::kNotSupported, "it works only in place, so pass out=(var, m, v)");
        },
    .form = Form::kComposite,
});

}  // namespace anynpu::backend::optim
