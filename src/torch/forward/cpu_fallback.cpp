#include <ATen/autocast_mode.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

#include "runtime/error.h"
#include "runtime/findings.h"
#include "runtime/hooks.h"
#include "runtime/rule_table.h"
#include "torch/forward/gaps.h"
#include "torch/forward/operator_rules.h"

namespace anynpu::backend {
namespace {

// For operators that the engine lacks, such as another library's that has only a CPU kernel.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string name = c10::toString(op.operator_name());
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasKernelForDispatchKey(c10::DispatchKey::CPU), "The operator '",
                              name, "' has no kernel for the npu device, nor for the CPU.",
                              error_suffix(ErrorDomain::kOps, ErrorCode::kNotSupported));
  forbid_fallback_if_asked(name);
  const std::string detail =
      concat("The operator '", name,
             "' has no kernel for the npu device and will fall back to run on the CPU");
  if (applies(rules::kCpuFallback) && !report_rule(rules::kCpuFallback, detail)) {
    warn_once(name, describe(rules::kCpuFallback, detail));
  }
  // A copy of a view would lose writes.
  const auto call = [&] { at::native::cpu_fallback(op, stack, /*error_on_views=*/true); };
  // A library with autocast rules for other devices, as torchvision, computes in float32 under it.
  const bool widens = at::autocast::is_autocast_enabled(c10::kPrivateUse1) &&
                      (op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU) ||
                       op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA));
  const c10::ScalarType low = at::autocast::get_autocast_dtype(c10::kPrivateUse1);
  widens ? call_widened(op, *stack, low, at::kFloat, call) : call();
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace anynpu::backend
