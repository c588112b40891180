#include "runtime/host/host_event.h"

#include "runtime/error.h"
#include "runtime/host/host_stream.h"

namespace anynpu {

void HostEvent::record_on(Stream& stream) {
  Record next{.queue = stream.as_host()->queue()};
  next.ticket = next.queue->last_ticket();
  if (timing_) {
    next.time = std::make_shared<Clock::time_point>(Clock::now());
    if (next.pending()) {
      next.ticket = next.queue->push("event", [time = next.time] { *time = Clock::now(); });
    }
  }
  const std::scoped_lock lock(mutex_);
  std::swap(record_, next);
}

void HostEvent::hold_back(Stream& stream) {
  const Record awaited = latest();
  WorkQueue& queue = *stream.as_host()->queue();
  if (!awaited.pending() || awaited.queue.get() == &queue) return;
  queue.push("wait_event", [awaited] { awaited.queue->wait_in_task(awaited.ticket); });
}

bool HostEvent::query() { return !latest().pending(); }

void HostEvent::wait(Timeout timeout) {
  const Record awaited = latest();
  if (awaited.queue) awaited.queue->wait(awaited.ticket, timeout);
}

double HostEvent::milliseconds_since(Event& start) {
  const Clock::time_point begin = dynamic_cast<HostEvent&>(start).time();
  return std::chrono::duration<double, std::milli>(time() - begin).count();
}

HostEvent::Record HostEvent::latest() {
  const std::scoped_lock lock(mutex_);
  return record_;
}

Clock::time_point HostEvent::time() {
  const Record recorded = latest();
  check_timed_event(timing_, recorded.queue != nullptr, !recorded.pending());
  return *recorded.time;
}

}  // namespace anynpu
