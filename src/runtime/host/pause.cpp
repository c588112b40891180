#include "runtime/host/pause.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <set>
#include <thread>

#include "runtime/fork.h"
#include "runtime/hooks.h"
#include "runtime/host/host_stream.h"
#include "runtime/stream_registry.h"
#include "runtime/wait.h"

namespace anynpu {
namespace {

constexpr auto kPausePoll = std::chrono::microseconds(100);

std::atomic<bool> g_paused{false};
std::atomic<int> g_out_of_turn{0};

Guarded<std::multiset<const WorkQueue*>>& resting() {
  static auto* const queues = [] {
    auto* made = new Guarded<std::multiset<const WorkQueue*>>;
    pthread_atfork(nullptr, nullptr, [] {
      resting().value.clear();
      g_paused = false;
      g_out_of_turn = 0;
    });
    return made;
  }();
  return *queues;
}

// Runs an action when it goes out of scope.
template <class Action>
auto finally(Action action) {
  const auto run = [action](const void* /*unused*/) { action(); };
  return std::unique_ptr<const void, decltype(run)>(&g_paused, run);
}

void poll_until(const std::function<bool()>& done) {
  hooks().wait([&] {
    if (done()) return true;
    std::this_thread::sleep_for(kPausePoll);
    return false;
  });
}

void mark_resting(const WorkQueue& queue, const std::function<void()>& wait) {
  {
    const std::scoped_lock lock(resting().mutex);
    resting().value.insert(&queue);
  }
  const auto unmark = finally([&] {
    const std::scoped_lock lock(resting().mutex);
    resting().value.erase(resting().value.find(&queue));
  });
  wait();
}

bool is_still(const std::shared_ptr<Stream>& stream) {
  const WorkQueue& queue = *stream->as_host()->queue();
  const std::scoped_lock lock(resting().mutex);
  return queue.idle() || resting().value.contains(&queue);
}

}  // namespace

// Work that is running may be waiting for work that the pause holds up. So an attempt gives up
// after a while, and the next is more patient.
void while_paused(const std::function<void()>& change) {
  resting();
  for (auto patience = std::chrono::milliseconds(100);; patience *= 2) {
    {
      g_paused = true;
      const auto resume = finally([] { g_paused = false; });
      const Clock::time_point deadline = Clock::now() + patience;
      bool still = false;
      poll_until([&] {
        still = g_out_of_turn == 0 && std::ranges::all_of(all_streams(), is_still);
        return still || Clock::now() > deadline;
      });
      if (still) return change();
    }
    std::this_thread::sleep_for(100 * kPausePoll);
  }
}

void sit_out_pause(const WorkQueue& queue) {
  while (g_paused) mark_resting(queue, [] { poll_until([] { return !g_paused; }); });
}

void rest(const WorkQueue& queue, const std::function<void()>& wait) {
  mark_resting(queue, wait);
  sit_out_pause(queue);
}

OutOfTurn::OutOfTurn() {
  for (++g_out_of_turn; g_paused; ++g_out_of_turn) {
    --g_out_of_turn;
    poll_until([] { return !g_paused; });
  }
}

OutOfTurn::~OutOfTurn() { --g_out_of_turn; }

}  // namespace anynpu
