#include "torch/device/compound_tensors.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/DeviceGuard.h>

namespace anynpu::backend {
namespace {

template <class Impl>
Impl& impl_of(const at::Tensor& tensor) {
  return *static_cast<Impl*>(tensor.unsafeGetTensorImpl());
}

at::Tensor empty_sparse_like(const at::Tensor& tensor, c10::Device device) {
  const c10::DeviceGuard guard(device);
  const c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, tensor.layout(), device));
  if (tensor.is_sparse())
    return at::detail::make_tensor<at::SparseTensorImpl>(keys, tensor.dtype());
  return at::detail::make_tensor<at::SparseCsrTensorImpl>(keys, device, tensor.layout(),
                                                          tensor.dtype());
}

}  // namespace

at::Tensor rebuild_from_parts(const at::Tensor& tensor, c10::Device device, PartMap map) {
  if (tensor.is_nested()) {
    const auto& nested = impl_of<at::native::NestedTensorImpl>(tensor);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        map(nested.get_unsafe_storage_as_tensor()), nested.get_nested_sizes(),
        nested.get_nested_strides(), nested.get_storage_offsets());
  }
  at::Tensor rebuilt = empty_sparse_like(tensor, device);
  assign_parts(rebuilt, tensor, map);
  return rebuilt;
}

void assign_parts(const at::Tensor& target, const at::Tensor& source, PartMap map) {
  if (source.is_nested()) return;  // Kernels write into its buffer, and never reshape it.
  if (source.is_sparse()) {
    const auto& from = impl_of<at::SparseTensorImpl>(source);
    auto& to = impl_of<at::SparseTensorImpl>(target);
    to.raw_resize_(from.sparse_dim(), from.dense_dim(), from.sizes());
    to.set_indices_and_values_unsafe(map(from.indices()), map(from.values()));
    to.set_coalesced(from.coalesced());
    return;
  }
  const auto& from = impl_of<at::SparseCsrTensorImpl>(source);
  impl_of<at::SparseCsrTensorImpl>(target).set_member_tensors(
      map(from.compressed_indices()), map(from.plain_indices()), map(from.values()), from.sizes());
}

}  // namespace anynpu::backend
