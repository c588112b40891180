#pragma once

#include <ATen/core/Tensor.h>
#include <torch/version.h>

// The names of a named tensor's dimensions, which PyTorch's kernels read and pass on. PyTorch 2.13
// has none.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13

#include <ATen/NamedTensorUtils.h>

namespace anynpu::backend {

inline bool has_names(const at::Tensor& tensor) { return tensor.has_names(); }

// For tensors of one rank.
inline void copy_names(const at::Tensor& to, const at::Tensor& from) {
  if (from.has_names()) at::internal_set_names_inplace(to, from.names());
}

inline void name_as_copy_of(const at::Tensor& dst, const at::Tensor& src) {
  if (!src.has_names()) return;
  at::namedinference::propagate_names_if_nonempty(
      dst, at::namedinference::compute_broadcast_outnames(dst, src));
}

}  // namespace anynpu::backend

#else

namespace anynpu::backend {

inline bool has_names(const at::Tensor& /*tensor*/) { return false; }
inline void copy_names(const at::Tensor& /*to*/, const at::Tensor& /*from*/) {}
inline void name_as_copy_of(const at::Tensor& /*dst*/, const at::Tensor& /*src*/) {}

}  // namespace anynpu::backend

#endif
