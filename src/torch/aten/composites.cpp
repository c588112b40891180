// Composite operators whose stock form is wrong for npu. They sit above autograd, so each is
// registered at the autograd key too.

#include <ATen/ops/_has_compatible_shallow_copy_type_native.h>
#include <ATen/ops/to_native.h>
#include <torch/library.h>

#include "runtime/hooks.h"
#include "runtime/rule_table.h"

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

at::Tensor to_dtype(const at::Tensor& self, c10::ScalarType dtype, bool non_blocking, bool copy,
                    std::optional<c10::MemoryFormat> memory_format) {
  if (dtype == at::kDouble && self.scalar_type() != at::kDouble) {
    const std::string detail = "Device do not support double dtype now: this cast gives float32";
    if (enforced(rules::kFloat64Cast, detail)) {
      warn_once(detail, describe(rules::kFloat64Cast, detail));
      dtype = at::kFloat;
    }
  }
  return at::native::to(self, dtype, non_blocking, copy, memory_format);
}

void register_composites(torch::Library& m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
  m.impl("to.dtype", TORCH_FN(to_dtype));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { register_composites(m); }
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_composites(m); }

}  // namespace anynpu::backend
