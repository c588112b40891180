#pragma once

#include <ATen/core/Tensor.h>

namespace anynpu::backend {

// at::empty without the dispatcher.
at::Tensor empty_on(int device, c10::IntArrayRef sizes, c10::ScalarType dtype,
                    std::optional<c10::MemoryFormat> memory_format = std::nullopt);

}  // namespace anynpu::backend
