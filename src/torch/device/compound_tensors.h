#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

// Sparse and nested tensors, which are made of dense parts.
namespace anynpu::backend {

using PartMap = c10::function_ref<at::Tensor(const at::Tensor&)>;

inline bool is_compound(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kKeys(
      {c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr, c10::DispatchKey::NestedTensor});
  return tensor.key_set().has_any(kKeys);
}

// The same kind of tensor on `device`, from what `map` makes of each part. A nested tensor's sizes,
// strides and offsets are always on the CPU, and are shared.
at::Tensor rebuild_from_parts(const at::Tensor& tensor, c10::Device device, PartMap map);

// Gives `target` the shape of `source`, and what `map` makes of its parts.
void assign_parts(const at::Tensor& target, const at::Tensor& source, PartMap map);

}  // namespace anynpu::backend
