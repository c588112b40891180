#include "runtime/stream.h"

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/error.h"

namespace anynpu {

void Stream::synchronize(Timeout timeout) {
  refuse_in_capture(*this, "synchronizing");
  const Past awaited = lineage_.past();
  wait(timeout);
  throw_faults(awaited);
  lineage_.forget(awaited);
}

void Event::record(Stream& stream) {
  Past recorded = stream.lineage().past();
  record_on(stream);
  const std::scoped_lock lock(past_mutex_);
  past_ = std::move(recorded);
}

void Event::block(Stream& stream) {
  const Past awaited = past();
  hold_back(stream);
  stream.lineage().follow(awaited);
}

void Event::synchronize(Timeout timeout) {
  const Past awaited = past();
  wait(timeout);
  throw_faults(awaited);
}

Past Event::past() {
  const std::scoped_lock lock(past_mutex_);
  return past_;
}

void order_after(Stream& later, Stream& earlier) {
  if (&later == &earlier) return;
  const std::unique_ptr<Event> event = engine().make_event(/*timing=*/false);
  event->record(earlier);
  event->block(later);
}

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
