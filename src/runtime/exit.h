#pragma once

#include <cstdint>

#include "runtime/export.h"

// A process that is about to succeed first finishes its work. If any of that has failed, and no
// wait has thrown the error, the process prints it and fails.
namespace anynpu {

// At exit, sleeps end early and pending work runs. Then no more work starts.
enum class Phase : uint8_t { kRunning, kFinishing, kStopped };
ANYNPU_API Phase phase() noexcept;

// Has this happen before the destructors of all that exists now, which the work may need.
ANYNPU_API void finish_work_at_exit();

// For a process that will end without running exit handlers. Returns the status to end with.
ANYNPU_API int finish_work(int status);

}  // namespace anynpu
