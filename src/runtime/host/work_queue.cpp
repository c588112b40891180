#include "runtime/host/work_queue.h"

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/capture.h"
#include "runtime/error.h"
#include "runtime/exit.h"
#include "runtime/fork.h"
#include "runtime/host/pause.h"
#include "runtime/status.h"
#include "runtime/wait.h"

namespace anynpu {
namespace {

thread_local const WorkQueue* t_worker_of = nullptr;
thread_local WorkQueue::Place* t_innermost = nullptr;

// How soon a task that only waits notices that the process exits.
constexpr auto kExitPoll = std::chrono::milliseconds(20);

Error queued_error(std::string_view name, ErrorCode code, std::string_view cause) {
  // PyTorch's messages end with a C++ backtrace, which says nothing about the launch.
  cause = cause.substr(0, cause.find("\nException raised from"));
  if (cause.starts_with(concat(name, ": "))) cause.remove_prefix(name.size() + 2);
  return {ErrorDomain::kOps, code,
          concat(name, " failed after it was queued on an npu stream: ", cause,
                 "\nThe Python traceback shows a later call. Set ASCEND_LAUNCH_BLOCKING=1 to see "
                 "the one that failed.")};
}

std::optional<Error> run(std::string_view name, const std::function<void()>& task) {
  try {
    task();
    return std::nullopt;
  } catch (const Error& error) {
    return queued_error(name, error.code(), error.message());
  } catch (const std::exception& error) {
    return queued_error(name, ErrorCode::kAcl, error.what());
  }
}

void rest_if_worker(const std::function<void()>& wait) {
  t_worker_of != nullptr ? rest(*t_worker_of, wait) : wait();
}

// Signals must reach the program's own threads, where they can end a blocking call.
void block_asynchronous_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGALRM, SIGCHLD}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

struct WorkQueue::State {
  struct Task {
    std::string_view name;
    Launch launch;
    std::function<void()> run;
    std::vector<std::shared_ptr<void>> retained;
  };

  // False while the next number is a place.
  bool has_next(Ticket done) const { return !tasks.empty() && tasks.begin()->first == done + 1; }

  std::mutex mutex;
  std::condition_variable work_pushed;
  std::condition_variable work_done;
  std::map<Ticket, Task> tasks;  // The one that is running stays at the front.
  bool has_worker = false;
  bool busy = false;
  bool closed = false;
};

// Sees all queues through fork().
class WorkQueue::Registry {
 public:
  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  void add(WorkQueue* queue) {
    const std::scoped_lock lock(mutex_);
    queues_.insert(queue);
  }

  void remove(WorkQueue* queue) {
    const std::scoped_lock lock(mutex_);
    queues_.erase(queue);
  }

 private:
  Registry() {
    pthread_atfork(nullptr, nullptr, [] { get().restart_in_child(); });
  }

  // The child has no workers, and their state may be locked, so it is abandoned.
  void restart_in_child() {
    for (WorkQueue* queue : queues_) {
      [[maybe_unused]] const State* abandoned = queue->state_.release();
      queue->state_ = std::make_unique<State>();
      queue->waiters_ = 0;
    }
    Place::give_up_all();
    for (WorkQueue* queue : queues_) {
      if (queue->idle()) continue;
      post_fault({.source = queue->source_},
                 {ErrorDomain::kPta, ErrorCode::kUnavailable,
                  "work that was pending at fork() never ran in this process; synchronize before "
                  "forking"},
                 /*excused=*/true);
      queue->done_ = queue->last_ticket();
    }
  }

  ForkSafeMutex mutex_;
  std::set<WorkQueue*> queues_;
};

WorkQueue::Place* WorkQueue::Place::holder_of(const WorkQueue& queue) {
  Place* place = t_innermost;
  while (place != nullptr && (place->queue_ != &queue || place->ticket_ == 0)) {
    place = place->outer_;
  }
  return place;
}

bool WorkQueue::Place::try_take(WorkQueue& queue) {
  Ticket last = queue.done_;
  if (queue.pushed_.compare_exchange_strong(last, last + 1)) {
    enter(queue, last + 1);
  } else if (holder_of(queue) != nullptr) {
    enter(queue, 0);
  }
  return held();
}

void WorkQueue::Place::take(WorkQueue& queue) {
  if (try_take(queue)) return;
  give_up_all();
  enter(queue, queue.draw_and_wait());
}

void WorkQueue::Place::enter(WorkQueue& queue, Ticket ticket) {
  queue_ = &queue;
  ticket_ = ticket;
  outer_ = std::exchange(t_innermost, this);
  if (ticket != 0) sit_out_pause(queue);
}

void WorkQueue::Place::leave() {
  t_innermost = outer_;
  if (ticket_ != 0) queue_->finish(ticket_);
}

void WorkQueue::Place::give_up_all() {
  for (Place* place = t_innermost; place != nullptr; place = place->outer_) {
    if (place->ticket_ != 0) place->queue_->finish(std::exchange(place->ticket_, 0));
  }
}

template <class Wait>
void WorkQueue::Place::aside(const Wait& wait) {
  Place* again = t_innermost != nullptr ? holder_of(*t_innermost->queue_) : nullptr;
  give_up_all();
  wait();
  if (again == nullptr) return;
  again->ticket_ = again->queue_->draw_and_wait();
  sit_out_pause(*again->queue_);
}

WorkQueue::WorkQueue(Stream& stream)
    : stream_(&stream), source_(stream.lineage().source()), state_(std::make_unique<State>()) {
  Registry::get().add(this);
}

WorkQueue::~WorkQueue() { Registry::get().remove(this); }

WorkQueue::Ticket WorkQueue::last_ticket() const {
  const Ticket last = pushed_;
  return reached(last) || !held_by_caller() ? last : done_.load();
}

WorkQueue::Ticket WorkQueue::push(std::string_view name, std::function<void()> task) {
  if (Capture* capture = any_stream_captures() ? detail::find_capture(stream_) : nullptr) {
    capture->record(name, std::move(task));
    return last_ticket();
  }
  // Waiting for half of the queue lets producer and worker run in long turns.
  if (const Ticket last = last_ticket(); last >= kMaxPending && !reached(last - kMaxPending + 1)) {
    wait(last - (kMaxPending / 2));
  }
  Ticket ticket = 0;
  const auto append = [&] {
    const std::scoped_lock lock(state_->mutex);
    start_worker();
    enqueue(ticket = ++pushed_, name, std::move(task));
  };
  held_by_caller() ? Place::aside(append) : append();  // Its later work must follow the task.
  return ticket;
}

void WorkQueue::start_worker() {
  if (state_->has_worker) return;
  // As late as possible, to come before the destructors of what tasks use.
  [[maybe_unused]] static const bool registered = (finish_work_at_exit(), true);
  std::thread([self = shared_from_this()] { self->work(); }).detach();
  state_->has_worker = true;
}

void WorkQueue::enqueue(Ticket ticket, std::string_view name, std::function<void()> task) {
  state_->tasks.emplace(
      ticket, State::Task{.name = name, .launch = new_launch(source_), .run = std::move(task)});
  state_->work_pushed.notify_one();
}

void WorkQueue::retain(std::shared_ptr<void> owner) {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->tasks.empty()) state_->tasks.rbegin()->second.retained.push_back(std::move(owner));
}

void WorkQueue::work() {
  t_worker_of = this;
  block_asynchronous_signals();
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  while (true) {
    state.work_pushed.wait(
        lock, [&] { return state.has_next(done_) || (state.closed && state.tasks.empty()); });
    if (state.tasks.empty() || phase() == Phase::kStopped) return;
    state.busy = true;
    State::Task& task = state.tasks.begin()->second;
    lock.unlock();
    sit_out_pause(*this);
    if (const auto error = run(task.name, task.run)) post_fault(task.launch, *error);
    collect_reports();
    task.run = nullptr;

    lock.lock();
    auto finished = state.tasks.extract(state.tasks.begin());
    lock.unlock();
    finished = {};  // Before the task counts as done, so that a waiter finds the memory free.

    lock.lock();
    ++done_;
    state.busy = false;
    state.work_done.notify_all();
  }
}

WorkQueue::Ticket WorkQueue::draw_and_wait() {
  const Ticket ticket = ++pushed_;
  try {
    block_until(ticket - 1, {});
  } catch (...) {
    const std::scoped_lock lock(state_->mutex);
    start_worker();
    enqueue(ticket, "nothing", [] {});
    throw;
  }
  return ticket;
}

void WorkQueue::finish(Ticket ticket) {
  done_ = ticket;
  if (pushed_ == ticket && waiters_ == 0) return;
  const std::scoped_lock lock(state_->mutex);
  state_->work_pushed.notify_one();
  state_->work_done.notify_all();
}

template <class Done>
bool WorkQueue::sleep_until(Clock::time_point until, const Done& done) {
  std::unique_lock lock(state_->mutex);
  ++waiters_;
  const bool happened = state_->work_done.wait_until(lock, until, done);
  --waiters_;
  return happened;
}

void WorkQueue::block_until(Ticket ticket, Timeout timeout) {
  if (reached(ticket)) return;
  wait_interruptibly(timeout, [&](Clock::time_point until) {
    return sleep_until(until, [&] { return reached(ticket) || phase() == Phase::kStopped; });
  });
}

void WorkQueue::wait(Ticket ticket, Timeout timeout) {
  if (!reached(ticket)) Place::aside([&] { block_until(ticket, timeout); });
}

// At exit, a thread that holds a place may never run again.
void WorkQueue::wait_in_task(Ticket ticket) {
  const auto is_over = [&] {
    return reached(ticket) || phase() == Phase::kStopped ||
           (phase() == Phase::kFinishing && !state_->busy && !state_->has_next(done_));
  };
  rest_if_worker([&] {
    while (!sleep_until(Clock::now() + kExitPoll, is_over)) {
    }
  });
}

// A task that is running must end before its code is torn down.
void WorkQueue::settle() {
  if (phase() == Phase::kFinishing) return wait_in_task(pushed_);
  std::unique_lock lock(state_->mutex);
  state_->work_done.wait(lock, [&] { return !state_->busy; });
}

void WorkQueue::close() {
  const std::scoped_lock lock(state_->mutex);
  state_->closed = true;
  state_->work_pushed.notify_one();
}

void sleep_in_task(std::chrono::nanoseconds duration) {
  const Clock::time_point start = Clock::now();
  rest_if_worker([&] {
    for (auto left = duration; left.count() > 0 && phase() == Phase::kRunning;
         left = duration - (Clock::now() - start)) {
      std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(left, kExitPoll));
    }
  });
}

bool on_worker_thread() noexcept { return t_worker_of != nullptr; }

}  // namespace anynpu
