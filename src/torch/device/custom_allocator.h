#pragma once

#include <c10/core/Allocator.h>

#include <cstddef>
#include <cstdint>

#include "runtime/export.h"
#include "runtime/stream.h"

namespace anynpu::backend {

// The addresses of a program's own functions, as NPUPluggableAllocator takes them, or zeros.
struct CustomAllocator {
  uintptr_t allocate = 0;  // void* (size_t bytes, int device, aclrtStream)
  uintptr_t free = 0;      // void (void* block, size_t bytes, int device, aclrtStream)
};

// For the whole process. Throws once the device is initialised.
ANYNPU_API void set_custom_allocator(CustomAllocator allocator);
// For this thread's allocations on that device, which it takes over from the former.
ANYNPU_API CustomAllocator exchange_thread_allocator(int device, CustomAllocator allocator);

// Bytes for a twin. Empty unless a custom allocator is in force, and during a capture.
c10::DataPtr allocate_custom(size_t bytes, Stream& stream);

// A twin may end on any thread, and `free` may wait for the device. So blocks are given back only
// here, which the next custom allocation calls too.
void free_custom_blocks();

}  // namespace anynpu::backend
