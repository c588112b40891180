#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace anynpu::backend {

using MaybeTensor = std::optional<at::Tensor>;

// The dispatcher passes an absent tensor in either of two ways.
inline bool is_given(const MaybeTensor& tensor) { return tensor.has_value() && tensor->defined(); }

}  // namespace anynpu::backend
