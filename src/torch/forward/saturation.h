#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/export.h"

// The older chips have no infinity and no NaN. A status bit of the device tells of an overflow.
namespace anynpu::backend {

// Whether arithmetic saturates in this process. Decided at the first call.
ANYNPU_API bool saturates();

// False for operators that only move, choose or compare values.
bool can_overflow(const c10::OperatorHandle& op);

// Launches that for a result, in place. Leaves alone what is not a real, dense tensor of floats.
void saturate(const at::Tensor& result);

// Whether a result has saturated since the last clearing. Both wait for the current stream.
ANYNPU_API bool has_overflowed(int device);
ANYNPU_API void clear_overflow(int device);

}  // namespace anynpu::backend
