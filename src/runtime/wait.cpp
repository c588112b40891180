#include "runtime/wait.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/hooks.h"

namespace anynpu {

void wait_interruptibly(Timeout timeout, const std::function<bool(Clock::time_point)>& wait_until) {
  constexpr auto kSlice = std::chrono::milliseconds(50);
  const Clock::time_point deadline = timeout ? Clock::now() + *timeout : Clock::time_point::max();
  bool happened = false;
  hooks().wait([&] {
    happened = wait_until(std::min(deadline, Clock::now() + kSlice));
    return happened || Clock::now() >= deadline;
  });
  if (timeout && !happened) {
    fail(ErrorCode::kTimeout, "the stream's work did not finish within ", timeout->count(), " ms");
  }
}

}  // namespace anynpu
