#pragma once

#include "runtime/export.h"

namespace anynpu::backend {

// Makes PrivateUse1 the npu device. Chooses the engine but does not initialise it. Call it once.
ANYNPU_API void activate();

}  // namespace anynpu::backend
