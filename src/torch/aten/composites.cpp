// Composite operators whose stock form is wrong for npu. They sit above autograd, so each is
// registered at the autograd key too.

#include <ATen/ExpandUtils.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_has_compatible_shallow_copy_type_native.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding_native.h>
#include <ATen/ops/one_hot_native.h>
#include <ATen/ops/take_along_dim_native.h>
#include <ATen/ops/to_native.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <string>
#include <utility>

#include "runtime/hooks.h"
#include "runtime/rule_table.h"
#include "torch/compat.h"
#include "torch/forward/index_guard.h"

namespace anynpu::backend {
namespace {

// Lets `parameter.data = ...` move between devices, which Module.to needs to keep weights tied.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || tensor.is_privateuseone()) && !tensor.is_nested() &&
           !tensor.is_quantized();
  };
  return (is_plain(self) && is_plain(from) && self.layout() == from.layout()) ||
         at::native::_has_compatible_shallow_copy_type(self, from);
}

thread_local bool t_casts_are_pytorchs = false;

// The rule on casts to float64 is for the user's own, not for those inside a stock composite.
void run_with_exact_casts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const bool outer = std::exchange(t_casts_are_pytorchs, true);
  const auto restore = c10::make_scope_exit([outer] { t_casts_are_pytorchs = outer; });
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

at::Tensor to_dtype(const at::Tensor& self, c10::ScalarType dtype, bool non_blocking, bool copy,
                    std::optional<c10::MemoryFormat> memory_format) {
  if (dtype == at::kDouble && self.scalar_type() != at::kDouble && !t_casts_are_pytorchs) {
    const std::string detail = "Device do not support double dtype now: this cast gives float32";
    if (enforced(rules::kFloat64Cast, detail)) {
      warn_once(detail, describe(rules::kFloat64Cast, detail));
      dtype = at::kFloat;
    }
  }
  return at::native::to(self, dtype, non_blocking, copy, memory_format);
}

// An error about their indices should not name the operator that they are made of.
at::Tensor embedding(const at::Tensor& weight, const at::Tensor& indices, c10::SymInt padding_idx,
                     bool scale_grad_by_freq, bool sparse) {
  const OuterOperator name("aten::embedding");
  return at::native::embedding_symint(weight, indices, std::move(padding_idx), scale_grad_by_freq,
                                      sparse);
}

at::Tensor one_hot(const at::Tensor& self, int64_t num_classes) {
  const OuterOperator name("aten::one_hot");
  if (self.scalar_type() != at::kInt) return at::native::one_hot(self, num_classes);
  return at::native::one_hot(self.to(at::kLong), num_classes).to(at::kInt);
}

at::Tensor broadcast_except(const at::Tensor& tensor, const at::Tensor& other, int64_t dim) {
  c10::SymDimVector sizes(other.sym_sizes());
  sizes[dim] = tensor.sym_size(dim);
  return tensor.expand_symint(at::infer_size_symint(sizes, tensor.sym_sizes()));
}

// The stock form takes any index modulo the size, and this one has take() check it. Tracers find it
// in place of their own decomposition, so it must take symbolic sizes.
at::Tensor take_along_dim(const at::Tensor& self, const at::Tensor& indices,
                          std::optional<int64_t> axis) {
  const OuterOperator name("aten::take_along_dim");
  if (!axis || indices.scalar_type() != at::kLong || self.dim() != indices.dim() ||
      self.dim() == 0 || self.device() != indices.device()) {
    return at::native::take_along_dim(self, indices, axis);
  }
  const int64_t dim = c10::maybe_wrap_dim(*axis, self.dim());
  const c10::Scalar size = self.sym_size(dim);
  const at::Tensor wrapped = at::areAnyTensorSubclassLike({self, indices})
                                 ? indices.add(indices.lt(0).mul(size))
                                 : at::arange(size, indices.options()).take(indices);
  return broadcast_except(self, wrapped, dim).gather(dim, broadcast_except(wrapped, self, dim));
}

at::Tensor& take_along_dim_out(const at::Tensor& self, const at::Tensor& indices,
                               std::optional<int64_t> axis, at::Tensor& out) {
  const OuterOperator name("aten::take_along_dim");
  if (axis && indices.scalar_type() == at::kLong && self.dim() > 0 &&
      !at::areAnyTensorSubclassLike({self, indices})) {
    at::arange(self.size(*axis), indices.options()).take(indices);
  }
  return at::native::take_along_dim_out(self, indices, axis, out);
}

void register_composites(torch::Library& m) {
  m.impl("take_along_dim", TORCH_FN(take_along_dim));
  m.impl("take_along_dim.out", TORCH_FN(take_along_dim_out));
  m.impl("one_hot", TORCH_FN(one_hot));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
  m.impl("to.dtype", TORCH_FN(to_dtype));
  if (!compat::kQuantileCastsToDouble) return;
  for (const std::string name : {"quantile", "nanquantile"}) {
    for (const char* overload : {"", ".out", ".scalar", ".scalar_out"}) {
      m.impl((name + overload).c_str(),
             torch::CppFunction::makeFromBoxedFunction<&run_with_exact_casts>());
    }
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  register_composites(m);
  m.impl("embedding", TORCH_FN(embedding));  // It has a gradient of its own.
}
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_composites(m); }

}  // namespace anynpu::backend
