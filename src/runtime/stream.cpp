#include "runtime/stream.h"

#include "runtime/error.h"

namespace anynpu {

void Event::check_timed_event(bool timing, bool recorded, bool complete) {
  if (!timing) fail(ErrorCode::kParam, "Both events must be created with timing enabled");
  if (!recorded) {
    fail(ErrorCode::kParam, "Both events must be recorded before calculating elapsed time");
  }
  if (!complete) {
    fail(ErrorCode::kUnavailable, "Both events must be completed before calculating elapsed time");
  }
}

}  // namespace anynpu
