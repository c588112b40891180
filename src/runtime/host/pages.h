#pragma once

#include <cstddef>

#include "runtime/export.h"

namespace anynpu {

// Below this size, zero_bytes() is a memset.
inline constexpr size_t kLazyZeroBytes = 1 << 20;

// Sets host memory to zero, without making the system back the pages that were never written.
ANYNPU_API void zero_bytes(void* start, size_t bytes);

}  // namespace anynpu
