#include "runtime/host/parallel.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace anynpu {
namespace {

std::atomic<ParallelFor> g_replacement{nullptr};

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? std::max(CPU_COUNT(&cores), 1) : 1;
}

// Runs one job at a time. Never destroyed: its threads sleep until the process ends.
class ThreadPool {
 public:
  ThreadPool() {
    for (int i = 1; i < threads_; ++i) std::thread([this] { help(); }).detach();
  }

  // False, having done nothing, if the pool is taken or its threads were lost in a fork.
  bool try_run(int64_t count, int64_t grain, const RangeWork& work) {
    if (getpid() != owner_ || taken_.exchange(true)) return false;
    std::unique_lock lock(mutex_);
    work_ = &work;
    count_ = count;
    parts_ = unfinished_ = std::min<int64_t>(threads_, count / grain);
    next_part_ = 0;
    job_posted_.notify_all();
    run_parts(lock);
    job_done_.wait(lock, [&] { return unfinished_ == 0; });
    taken_ = false;
    return true;
  }

 private:
  void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_posted_.wait(lock, [&] { return next_part_ < parts_; });
      run_parts(lock);
    }
  }

  void run_parts(std::unique_lock<std::mutex>& lock) {
    while (next_part_ < parts_) {
      const int64_t begin = count_ * next_part_ / parts_;
      const int64_t end = count_ * ++next_part_ / parts_;
      const RangeWork& work = *work_;
      lock.unlock();
      work(begin, end);
      lock.lock();
      if (--unfinished_ == 0) job_done_.notify_one();
    }
  }

  const int threads_ = usable_cores();
  const pid_t owner_ = getpid();
  std::atomic<bool> taken_{false};
  std::mutex mutex_;
  std::condition_variable job_posted_;
  std::condition_variable job_done_;
  const RangeWork* work_ = nullptr;
  int64_t count_ = 0;
  int64_t parts_ = 0;
  int64_t next_part_ = 0;
  int64_t unfinished_ = 0;
};

bool run_in_parallel(int64_t count, int64_t grain, const RangeWork& work) {
  if (const ParallelFor replacement = g_replacement) {
    replacement(count, grain, work);
    return true;
  }
  static auto* const pool = new ThreadPool;
  return pool->try_run(count, grain, work);
}

}  // namespace

void parallel_for(int64_t count, int64_t grain, const RangeWork& work) {
  if (count <= 0) return;
  grain = std::max<int64_t>(grain, 1);
  if (count / grain < 2 || !run_in_parallel(count, grain, work)) work(0, count);
}

void set_parallel_for(ParallelFor replacement) { g_replacement = replacement; }

}  // namespace anynpu
