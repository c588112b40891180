#include "torch/aten/wrappers.h"

#include <ATen/ops/kron_native.h>
#include <ATen/ops/matmul_native.h>

#include <algorithm>

#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "runtime/text.h"
#include "torch/device/options.h"
#include "torch/forward/results.h"
#include "torch/forward/saturation.h"

namespace anynpu::backend {
namespace {

class WrappedStockKernel final : public c10::OperatorKernel {
 public:
  WrappedStockKernel(c10::DispatchKey stock, Wrapper wrapper) : stock_(stock), wrapper_(wrapper) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    wrapper_(op, *stack, [&] { op.callBoxedForDispatchKey(stock_, *stack); });
  }

 private:
  c10::DispatchKey stock_;
  Wrapper wrapper_;
};

void gelu_by_tanh(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  c10::IValue& form = *find_argument(op, stack, "approximate");
  if (!PyTorchResults::active() && form.toStringView() == "none" && gelu_is_tanh()) form = "tanh";
  call();
}

// For a composite that is one kernel on Ascend. Its steps keep PyTorch's layouts, indices and
// masks, which nobody sees.
void as_one_kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  if (PyTorchResults::active()) return call();
  const c10::IValue input = torch::jit::peek(stack, 0, op.schema().arguments().size());
  {
    const PyTorchResults unseen;
    call();
  }
  if (stack.back().isSameIdentity(input)) return;
  ResultForm form;
  form.contiguous = applies(rules::kContiguousResults);
  form.saturated = saturates() && !op.schema().name().starts_with("aten::max_pool");
  form.finish(results_on(op, stack));
}

// Saturated gradients are finite, so the device's status must tell.
void unscale_by_status(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  const at::Tensor found_inf = find_argument(op, stack, "found_inf")->toTensor();
  call();
  if (!saturates() || !has_overflowed(found_inf.device().index())) return;
  clear_overflow(found_inf.device().index());
  found_inf.fill_(1);
}

void doubt_rank(std::string_view op, int64_t most, const at::Tensor& a, const at::Tensor& b) {
  const int64_t rank = std::max(a.dim(), b.dim());
  if (rank <= most) return;
  refuse(rules::kOperatorRank, concat(op, " takes at most ", most, " dimensions, got ", rank));
}

at::Tensor checked_matmul(const at::Tensor& self, const at::Tensor& other) {
  doubt_rank("matmul", 6, self, other);
  return at::native::matmul(self, other);
}

at::Tensor checked_kron(const at::Tensor& self, const at::Tensor& other) {
  doubt_rank("kron", 4, self, other);
  return at::native::kron(self, other);
}

}  // namespace

void wrap_forwarders(torch::Library& aten, Overloads names, Wrapper wrapper) {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::PrivateUse1;
  for (const char* name : names) {
    aten.impl(name, torch::dispatch(kKey, torch::CppFunction::makeFromBoxedKernel(
                                              make_forwarder(kKey, wrapper))));
  }
}

void wrap_stock_kernels(torch::Library& aten, Overloads names, c10::DispatchKey npu_key,
                        c10::DispatchKey stock, Wrapper wrapper) {
  for (const char* name : names) {
    aten.impl(name,
              torch::dispatch(npu_key, torch::CppFunction::makeFromBoxedFunctor(
                                           std::make_unique<WrappedStockKernel>(stock, wrapper))));
  }
}

c10::IValue* find_argument(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           std::string_view name) {
  const std::optional<int> position = op.schema().argumentIndexWithName(name);
  return position ? &torch::jit::peek(stack, *position, op.schema().arguments().size()) : nullptr;
}

void register_wrappers(torch::Library& aten) {
  using enum c10::DispatchKey;
  wrap_forwarders(aten, {"gelu", "gelu_", "gelu.out", "gelu_backward", "gelu_backward.grad_input"},
                  &gelu_by_tanh);
  // So that the second derivative is that of the same function.
  wrap_stock_kernels(aten, {"gelu_backward"}, AutogradPrivateUse1, Autograd, &gelu_by_tanh);

  for (const c10::DispatchKey key : {PrivateUse1, AutogradPrivateUse1}) {
    wrap_stock_kernels(aten,
                       {"scaled_dot_product_attention", "max_pool1d", "max_pool2d", "max_pool3d"},
                       key, CompositeImplicitAutograd, &as_one_kernel);
  }
  wrap_stock_kernels(aten, {"dropout"}, AutogradPrivateUse1, CompositeImplicitAutograd,
                     &as_one_kernel);
  aten.impl("matmul", torch::dispatch(AutogradPrivateUse1, TORCH_FN(checked_matmul)));
  aten.impl("kron", torch::dispatch(AutogradPrivateUse1, TORCH_FN(checked_kron)));
  wrap_forwarders(aten, {"_amp_foreach_non_finite_check_and_unscale_"}, &unscale_by_status);

  register_side_results(aten);
  register_accepted_arguments(aten);
  register_batch_norm(aten);
}

}  // namespace anynpu::backend
