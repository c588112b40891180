#pragma once

#include <cstdint>
#include <string>

#include "runtime/engine.h"
#include "runtime/export.h"
#include "runtime/settings.h"

// The virtual devices. Nothing here initialises CUDA except engine(), so a process may look at the
// devices and fork afterwards.
namespace anynpu {

// Tells the runtime that its caller cannot work with the cuda engine. Call before engine_kind().
ANYNPU_API void rule_out_cuda(const std::string& reason);

// Decided once. Throws if ANYNPU_ENGINE asks for cuda and that is not usable.
ANYNPU_API EngineKind engine_kind();

// Follows ASCEND_RT_VISIBLE_DEVICES until the runtime is initialised.
ANYNPU_API int device_count();

// Throws ErrorCode::kValue unless 0 <= device < device_count().
ANYNPU_API void check_device(int64_t device);

// The id that ASCEND_RT_VISIBLE_DEVICES knows a device by.
ANYNPU_API int installed_id(int device);

// The CUDA ordinal behind a virtual device; 0 on the host engine.
ANYNPU_API int physical_device(int device);

// The calling thread's device: 0 until it chooses one.
ANYNPU_API int current_device() noexcept;
ANYNPU_API void set_current_device(int device);

// Initialises the runtime on first use, and applies the rule on use after a fork.
ANYNPU_API Engine& engine();
ANYNPU_API bool is_initialized() noexcept;

// Whether this process was forked from one whose runtime was initialised.
ANYNPU_API bool is_forked_child() noexcept;

// The smaller of the chip's memory and what the machine can give.
ANYNPU_API uint64_t device_capacity(int device);

}  // namespace anynpu
