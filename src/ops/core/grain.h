#pragma once

#include <cstdint>

namespace anynpu::ops {

// How many items of this size are worth waking a thread for.
constexpr int64_t grain(int64_t item_bytes) { return (int64_t{128} << 10) / (item_bytes + 16) + 1; }

}  // namespace anynpu::ops
