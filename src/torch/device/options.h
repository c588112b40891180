#pragma once

#include <optional>
#include <string>

#include "runtime/export.h"

// The strings of torch.npu.set_option. Python checks them; the backend reads a few.
namespace anynpu::backend {

ANYNPU_API void set_option(const std::string& key, const std::string& value);
ANYNPU_API std::optional<std::string> option(const std::string& key);

// Unless the user has chosen, it is on for the 910A and the 310P.
ANYNPU_API bool jit_compile_is_on();
// TORCH_NPU_USE_COMPATIBLE_IMPL, unless use_compatible_impl() has been called since.
ANYNPU_API bool compatible_impl_is_asked();
// Whether gelu and max pooling are PyTorch's: if that is asked for, and always on the 950.
bool compatible_impl_is_on();
ANYNPU_API bool gelu_is_tanh();
bool internal_formats_allowed();

}  // namespace anynpu::backend
