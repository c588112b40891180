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

  // A number that a user's thread has drawn, to do that piece of work itself. It belongs to that
  // thread, and nests like a scope. A thread gives up its places while it waits, so they cannot
  // deadlock, and then takes the innermost again.
  class ANYNPU_API Place {
   public:
    Place() = default;
    Place(const Place&) = delete;
    Place& operator=(const Place&) = delete;
    ~Place() {
      if (held()) leave();
    }

    bool held() const { return queue_ != nullptr; }
    // Succeeds if the queue is idle().
    bool try_take(WorkQueue& queue);
    void take(WorkQueue& queue);

   private:
    friend class WorkQueue;

    static Place* holder_of(const WorkQueue& queue);
    static void give_up_all();
    template <class Wait>
    static void aside(const Wait& wait);
    void enter(WorkQueue& queue, Ticket ticket);
    void leave();

    WorkQueue* queue_ = nullptr;
    Ticket ticket_ = 0;  // 0 if an outer place has the number, or it was given up.
    Place* outer_ = nullptr;
  };

  explicit WorkQueue(Stream& stream);
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;
  ~WorkQueue();

  Ticket push(std::string_view name, std::function<void()> task);
  // Lets go of `owner` once the tasks pushed so far are done.
  void retain(std::shared_ptr<void> owner);

  // To a thread that holds a place, the queue ends just before it.
  Ticket last_ticket() const;
  bool reached(Ticket ticket) const { return done_ >= ticket; }
  bool idle() const { return reached(last_ticket()); }
  bool held_by_caller() const { return Place::holder_of(*this) != nullptr; }

  // For users' threads: can be interrupted. What a task throws becomes a fault.
  void wait(Ticket ticket, Timeout timeout = {});
  // For tasks of other queues. Ends early if the process exits without running that task.
  void wait_in_task(Ticket ticket);
  void settle();

  // Lets the worker end once the queue is empty.
  void close();

 private:
  struct State;
  class Registry;

  void work();
  // These two need the lock.
  void start_worker();
  void enqueue(Ticket ticket, std::string_view name, std::function<void()> task);

  template <class Done>
  bool sleep_until(std::chrono::steady_clock::time_point until, const Done& done);
  void block_until(Ticket ticket, Timeout timeout);
  Ticket draw_and_wait();
  void finish(Ticket ticket);

  const Stream* stream_;  // Only to find its capture: it may be gone.
  uint64_t source_;
  std::atomic<int> waiters_{0};
  std::atomic<Ticket> pushed_{0};
  std::atomic<Ticket> done_{0};
  std::unique_ptr<State> state_;
};

// Ends early when the process exits.
void sleep_in_task(std::chrono::nanoseconds duration);

// Whether the calling thread is the worker of a queue.
ANYNPU_API bool on_worker_thread() noexcept;

}  // namespace anynpu
