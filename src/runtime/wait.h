#pragma once

#include <chrono>
#include <functional>

#include "runtime/export.h"
#include "runtime/stream.h"

namespace anynpu {

using Clock = std::chrono::steady_clock;

// Waits in slices, so that the program's hook can interrupt it. `wait_until` returns whether the
// awaited thing has happened, no later than the time it is given.
ANYNPU_API void wait_interruptibly(Timeout timeout,
                                   const std::function<bool(Clock::time_point)>& wait_until);

}  // namespace anynpu
