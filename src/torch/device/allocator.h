#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/Exception.h>

#include <cstddef>

#include "runtime/error.h"
#include "runtime/export.h"
#include "runtime/memory/allocator_config.h"
#include "runtime/memory/stats.h"

namespace anynpu::backend {

// Allocates on the current device, and serves the memory calls of torch.accelerator.
ANYNPU_API c10::DeviceAllocator& npu_allocator();

c10::DataPtr allocate_on(int device, size_t bytes);

c10::CachingAllocator::Stat to_stat(const Counter& counter);

// Applies to all devices, and warns of the settings that have no effect on this engine.
ANYNPU_API void configure_allocator(const AllocatorConfig& config);

// Restates the engine allocator's own out-of-memory error as the npu device's.
[[noreturn]] void rethrow_out_of_memory(const c10::OutOfMemoryError& error, int device);

// Python must see a full device as torch.OutOfMemoryError.
template <class Function>
auto with_torch_memory_errors(const Function& function) {
  try {
    return function();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kMemory) throw;
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  }
}

}  // namespace anynpu::backend
