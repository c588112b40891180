#pragma once

#include <optional>
#include <string>

#include "runtime/export.h"

// The strings of torch.npu.set_option. Python checks them; the backend reads two.
namespace anynpu::backend {

ANYNPU_API void set_option(const std::string& key, const std::string& value);
ANYNPU_API std::optional<std::string> option(const std::string& key);

bool jit_compile_is_on();
bool internal_formats_allowed();

}  // namespace anynpu::backend
