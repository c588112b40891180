#pragma once

#include <memory>
#include <mutex>

#include "runtime/host/work_queue.h"
#include "runtime/stream.h"
#include "runtime/wait.h"

namespace anynpu {

class HostEvent final : public Event {
 public:
  explicit HostEvent(bool timing) : timing_(timing) {}

  bool query() override;
  void wait(Timeout timeout) override;
  double milliseconds_since(Event& start) override;

 private:
  struct Record {
    std::shared_ptr<WorkQueue> queue;  // Null until the event is recorded.
    WorkQueue::Ticket ticket = 0;
    std::shared_ptr<Clock::time_point> time;  // Written before the ticket is reached.

    bool pending() const { return queue && !queue->reached(ticket); }
  };

  void record_on(Stream& stream) override;
  void hold_back(Stream& stream) override;

  Record latest();
  Clock::time_point time();

  bool timing_;
  std::mutex mutex_;
  Record record_;
};

}  // namespace anynpu
