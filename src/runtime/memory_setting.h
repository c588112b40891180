#pragma once

#include <cstdint>
#include <optional>

namespace anynpu {

// ANYNPU_MEMORY in bytes, read once. Throws while it is invalid, as settings() then does.
std::optional<uint64_t> memory_setting();

}  // namespace anynpu
