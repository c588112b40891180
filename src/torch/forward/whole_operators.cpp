#include "torch/forward/whole_operators.h"

#include <ATen/ops/imag.h>
#include <ATen/ops/real.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/CallOnce.h>

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "torch/forward/gaps.h"
#include "torch/forward/operator_rules.h"

namespace anynpu::backend {
namespace {

// Only those whose parts would be judged otherwise than they are.
// clang-format off
constexpr auto kWholeOperators = std::to_array<std::string_view>({
    "_euclidean_dist", "affine_grid_generator", "argsort", "argsort.stable",
    "binary_cross_entropy_with_logits", "celu", "celu_", "conv_tbc", "fft_fftshift",
    "fft_ifftshift", "hann_window", "hann_window.periodic", "inverse", "inverse.out", "isclose",
    "isfinite", "kl_div", "l1_loss", "linalg_cholesky", "linalg_cholesky.out", "logsumexp",
    "logsumexp.out", "mv", "mv.out", "nanmedian.dim", "normal.float_float",
    "normal.float_float_out", "repeat", "repeat_interleave.self_Tensor",
    "repeat_interleave.self_int", "slogdet", "soft_margin_loss", "soft_margin_loss.out", "sort",
    "sort.values", "stack", "stack.out", "stft",
    // CUDA has kernels for these.
    "_foreach_exp", "_foreach_exp_", "_foreach_expm1", "_foreach_expm1_", "_foreach_log",
    "_foreach_log_", "_foreach_log10", "_foreach_log10_", "_foreach_log1p", "_foreach_log1p_",
    "_foreach_log2", "_foreach_log2_", "_foreach_reciprocal", "_foreach_reciprocal_"});
// clang-format on

// PyTorch sums the gradient of overlapping frames with index_add, which Ascend lacks for complex
// tensors. The transform is linear, so the two parts of the signal go through it one at a time.
void stft_by_parts(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<c10::IValue> given = std::span(stack).last(schema.arguments().size());
  const auto named = [&](std::string_view name) -> c10::IValue& {
    return given[schema.argumentIndexWithName(name).value_or(0)];
  };
  const at::Tensor self = named("self").toTensor();
  if (!self.is_complex() || !self.requires_grad() || named("onesided").toOptional<bool>() == true) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  }
  const bool gives_complex = named("return_complex").toOptional<bool>().value_or(true);
  named("onesided") = false;
  named("return_complex") = true;
  const auto transform = [&](const at::Tensor& part) {
    torch::jit::Stack own(given.begin(), given.end());
    own.front() = part;
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, own);
    return own.back().toTensor();
  };
  const at::Tensor sum =
      transform(at::real(self)).add(transform(at::imag(self)), c10::complex<double>(0, 1));
  torch::jit::drop(stack, given.size());
  stack.emplace_back(gives_complex ? sum : at::view_as_real(sum));
}

class WholeOperator final : public c10::OperatorKernel {
 public:
  explicit WholeOperator(c10::DispatchKey composite) : composite_(composite) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    c10::call_once(once_, [&] {
      rules_ = std::make_unique<OperatorRules>(op.schema());
      gap_ = OperatorGap(op.schema().name());
    });
    if (rules_->ruled_dtypes() != 0) {
      rules_->check(torch::jit::last(*stack, op.schema().arguments().size()));
    }
    const OwnOperatorScope scope;
    if (op.schema().name() == "aten::stft") return stft_by_parts(op, *stack);
    gap_.call_composite(op, *stack, [&] { op.callBoxedForDispatchKey(composite_, *stack); });
  }

 private:
  c10::DispatchKey composite_;
  c10::once_flag once_;
  std::unique_ptr<OperatorRules> rules_;
  OperatorGap gap_;
};

}  // namespace

void register_whole_operators(torch::Library& aten) {
  using enum c10::DispatchKey;
  for (const std::string_view name : kWholeOperators) {
    const std::string full = "aten::" + std::string(name);
    const size_t dot = std::min(full.find('.'), full.size());
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(
        {full.substr(0, dot), full.substr(std::min(dot + 1, full.size()))});
    if (!op || op->hasKernelForDispatchKey(PrivateUse1)) continue;

    const auto add = [&](c10::DispatchKey key, c10::DispatchKey composite) {
      aten.impl(full.c_str(),
                torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(
                                         std::make_unique<WholeOperator>(composite))));
    };
    if (op->hasKernelForDispatchKey(CompositeExplicitAutograd)) {
      add(PrivateUse1, CompositeExplicitAutograd);
    } else if (op->hasKernelForDispatchKey(CompositeImplicitAutograd)) {
      add(PrivateUse1, CompositeImplicitAutograd);
      add(AutogradPrivateUse1, CompositeImplicitAutograd);  // It comes apart above autograd.
    }
  }
}

}  // namespace anynpu::backend
