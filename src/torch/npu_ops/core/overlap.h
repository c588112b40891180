#pragma once

#include <ATen/core/Tensor.h>

namespace anynpu::backend {

// Whether two of the tensor's elements may lie in one place.
bool overlaps_itself(const at::Tensor& tensor);

// Whether some byte is in both. For tensors without data of their own: whether they are one tensor.
bool overlap(const at::Tensor& a, const at::Tensor& b);

}  // namespace anynpu::backend
