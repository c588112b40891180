#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "runtime/export.h"
#include "runtime/stream.h"

namespace anynpu {

// Runs tasks in order on one worker thread. Tasks are numbered from 1, so a number names a point in
// the queue: that is all an event needs. Thread-safe.
class ANYNPU_API WorkQueue : public std::enable_shared_from_this<WorkQueue> {
 public:
  using Ticket = uint64_t;

  // A producer that gets this far ahead waits for the worker.
  static constexpr uint64_t kMaxPending = 1024;

  WorkQueue();
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;
  ~WorkQueue();

  Ticket push(std::string_view name, std::function<void()> task);
  // Lets go of `owner` once the tasks pushed so far are done.
  void retain(std::shared_ptr<void> owner);

  Ticket last_ticket() const { return pushed_.load(std::memory_order_acquire); }
  bool reached(Ticket ticket) const { return done_.load(std::memory_order_acquire) >= ticket; }
  bool idle() const { return reached(last_ticket()); }

  // For users' threads: can be interrupted, and keeps errors for rethrow().
  void wait(Ticket ticket, Timeout timeout = {});
  // Throws, once, the first error of the tasks up to `ticket`.
  void rethrow(Ticket ticket);

  // For tasks of other queues. Ends early when the process exits.
  void wait_in_task(Ticket ticket);

  // Lets the worker end once the queue is empty.
  void close();

 private:
  struct State;
  class Registry;

  void work();

  std::atomic<Ticket> pushed_{0};
  std::atomic<Ticket> done_{0};
  std::unique_ptr<State> state_;
};

// Ends early when the process exits.
void sleep_in_task(std::chrono::nanoseconds duration);

// Whether the calling thread is the worker of a queue.
ANYNPU_API bool on_worker_thread() noexcept;

}  // namespace anynpu
