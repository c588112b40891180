#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "runtime/export.h"

// The blocks that aclrtMalloc and aclrtMallocHost have given out. Thread-safe.
namespace anynpu::acl {

// Beyond any memory, and small enough that sums of sizes cannot overflow.
inline constexpr size_t kMaxBytes = size_t{1} << 48;

enum class Place : uint8_t { kDevice, kHost };

ANYNPU_API void* allocate(Place place, size_t bytes);
// Waits for pending work first.
ANYNPU_API void deallocate(Place place, void* block);

ANYNPU_API bool is_allocated(const void* address);

// Throws ErrorCode::kParam if `address` is in one of our blocks and the bytes [begin, end) from it
// are not. Other memory, such as a framework's, is trusted.
ANYNPU_API void check_bounds(std::string_view argument, const void* address, int64_t begin,
                             int64_t end);

}  // namespace anynpu::acl
