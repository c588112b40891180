#include <c10/core/GradMode.h>

#include <cmath>

#include "runtime/rule_table.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::optim {
namespace {

using WideStates = std::array<Tensor, 3>;

// var, m and v in float32. They are the caller's own if those have that dtype.
WideStates widened(const Op& op, In grad, InList out) {
  op.check_tensor(grad, kFloats);
  op.check(out.size() == 3, "out must be (var, m, v), got ", out.size(), " tensors");
  for (In state : out) op.check_tensor(state, kFloats, {grad.shape});
  return {out[0]->to(at::kFloat), out[1]->to(at::kFloat), out[2]->to(at::kFloat)};
}

std::tuple<Tensor, Tensor, Tensor> narrowed(const WideStates& wide, InList out) {
  for (size_t i = 0; i < wide.size(); ++i) {
    if (!wide.at(i).is_same(*out[i])) out[i]->copy_(wide.at(i));
  }
  return {*out[0], *out[1], *out[2]};
}

void plain_adam(Op& op, const at::Scalar& beta1_power, const at::Scalar& beta2_power,
                const at::Scalar& lr, const at::Scalar& beta1, const at::Scalar& beta2,
                const at::Scalar& epsilon, In grad, bool nesterov, InList out, Out new_var,
                Out new_m, Out new_v) {
  const at::NoGradGuard no_grad;
  const WideStates wide = widened(op, grad, out);
  const double power1 = beta1_power.toDouble(), power2 = beta2_power.toDouble();
  op.limit(rules::kFusedForm, power1 < 1 && power2 <= 1,
           "beta1_power should be below 1 and beta2_power at most 1, got ", power1, " and ",
           power2);

  const double b1 = beta1.toDouble(), b2 = beta2.toDouble();
  const Tensor g = grad->to(at::kFloat);
  const auto& [var, m, v] = wide;
  m.lerp_(g, 1 - b1);
  v.mul_(b2).addcmul_(g, g, 1 - b2);
  var.addcdiv_(nesterov ? m.lerp(g, 1 - b1) : m, v.sqrt().add_(epsilon),
               -lr.toDouble() * std::sqrt(1 - power2) / (1 - power1));
  std::tie(new_var, new_m, new_v) = narrowed(wide, out);
}

void bert_adam(Op& op, const at::Scalar& lr, const at::Scalar& beta1, const at::Scalar& beta2,
               const at::Scalar& epsilon, In grad, const at::Scalar& max_grad_norm,
               const at::Scalar& global_grad_norm, const at::Scalar& weight_decay, InList out,
               Out new_var, Out new_m, Out new_v) {
  const at::NoGradGuard no_grad;
  const WideStates wide = widened(op, grad, out);
  const double b1 = beta1.toDouble(), b2 = beta2.toDouble(), most = max_grad_norm.toDouble(),
               rate = lr.toDouble(), eps = epsilon.toDouble();
  constexpr std::string_view kInstead =
      "(its formula is not published: use torch_npu.optim.NpuFusedBertAdam)";
  op.unsupported("weight_decay", weight_decay.toDouble() != 0, kInstead);
  op.unsupported("max_grad_norm", most > 0 && !(global_grad_norm.toDouble() <= most),
                 concat("below global_grad_norm ", kInstead));
  const Tensor g = grad->to(at::kFloat);
  const auto& [var, m, v] = wide;
  m.lerp_(g, 1 - b1);
  v.mul_(b2).addcmul_(g, g, 1 - b2);
  var.addcdiv_(m, v.sqrt().add_(eps), -rate);
  std::tie(new_var, new_m, new_v) = narrowed(wide, out);
}

constexpr const char* kBertAdamArguments =
    "(Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Scalar max_grad_norm, "
    "Scalar global_grad_norm, Scalar weight_decay, Scalar? step_size=None, int adam_mode=0";
constexpr const char* kPlainAdamArguments =
    "(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, Scalar beta2, Scalar "
    "epsilon, Tensor grad, bool? use_locking, bool? use_nesterov";

}  // namespace

const Operator kAdam({
    .schema = {"npu_apply_adam.out", kPlainAdamArguments,
               ", *, Tensor[] out) -> (Tensor, Tensor, Tensor)"},
    .summary = "One step, in place on `out=(var, m, v)`. The powers are `beta ** step`. Unlike in "
               "PyTorch, `epsilon` is added to `sqrt(v)` before its bias is corrected.",
    .examples = "0.9, 0.99, 0.1, 0.9, 0.99, 1e-8, full(n, 4), False, False, out=[full(n, 4), "
                "full(n, 4), full(n, 4)]",
    .body = plain_adam,
    .form = Form::kComposite,
    .writes = "out",
    .hints = "use_locking",
    .base_formats = k950,
    .deprecated = "torch.optim.Adam",
});

const Operator kAdamWithoutOut({
    .schema = {"npu_apply_adam", kPlainAdamArguments, ") -> (Tensor, Tensor, Tensor)"},
    .body =
        +[](Op& op) {
          op.fail(ErrorCode::kNotSupported, "it works only in place, so pass out=(var, m, v)");
        },
    .form = Form::kComposite,
});

const Operator kBertAdam({
    .schema = {"npu_bert_apply_adam.out", kBertAdamArguments,
               ", *, Tensor[] out) -> (Tensor, Tensor, Tensor)"},
    .summary =
        "One step of Adam that corrects no bias, in place on `out=(var, m, v)`. A "
        "`weight_decay`, or a `global_grad_norm` above a positive `max_grad_norm`, is refused.",
    .examples = "0.1, 0.9, 0.99, 1e-6, full(n, 4), 0.8, 0.7, 0.0, out=[full(n, 4), full(n, 4), "
                "full(n, 4)]",
    .body = bert_adam,
    .form = Form::kComposite,
    .writes = "out",
    .unsupported = "step_size adam_mode",
    .deprecated = "",
});

const Operator kBertAdamWithoutOut(kAdamWithoutOut, {"npu_bert_apply_adam", kBertAdamArguments,
                                                     ") -> (Tensor var, Tensor m, Tensor v)"});

}  // namespace anynpu::backend::optim
