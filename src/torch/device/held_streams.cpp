#include "torch/device/held_streams.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <deque>
#include <exception>
#include <optional>
#include <thread>
#include <unordered_map>

#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/trace.h"
#include "runtime/wait.h"

namespace anynpu::backend {
namespace {

constexpr std::chrono::seconds kPatience(20);

struct Hold {
  std::deque<Step> steps;
  std::thread::id launcher;  // The thread that is launching a step, if any.
};
using Holds = std::unordered_map<c10::Stream, Hold>;

Guarded<Holds>& holds() {
  static auto* const all = new Guarded<Holds>;
  return *all;
}

bool is_ready(const Step& step) { return !step.ready || step.ready(); }

void launch(c10::Stream stream, const Step& step) {
  if (!step.launch) return;
  const c10::StreamGuard guard(stream);
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::default_included_set,
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const trace::Unseen told_of_when_asked_for;
  step.launch();
}

std::optional<std::pair<c10::Stream, Step>> take_ready_step() {
  const std::scoped_lock lock(holds().mutex);
  for (auto& [stream, hold] : holds().value) {
    if (hold.launcher != std::thread::id() || !is_ready(hold.steps.front())) continue;
    hold.launcher = std::this_thread::get_id();
    std::pair taken(stream, std::move(hold.steps.front()));
    hold.steps.pop_front();
    return taken;
  }
  return std::nullopt;
}

void finish_step(c10::Stream stream) {
  const std::scoped_lock lock(holds().mutex);
  Hold& hold = holds().value.at(stream);
  hold.launcher = {};
  if (!hold.steps.empty()) return;
  holds().value.erase(stream);
  --detail::g_held_streams;
}

// Goes on after an error, or streams would stay held.
void launch_ready_steps() {
  std::exception_ptr first_error;
  while (const auto taken = take_ready_step()) {
    try {
      launch(taken->first, taken->second);
    } catch (...) {
      if (!first_error) first_error = std::current_exception();
    }
    finish_step(taken->first);
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace

std::atomic<int> detail::g_held_streams{0};

void launch_in_order(c10::Stream stream, std::span<const Step> steps) {
  for (; !steps.empty() && !is_held(stream) && is_ready(steps.front()); steps = steps.subspan(1)) {
    launch(stream, steps.front());
  }
  if (!steps.empty()) {
    const std::scoped_lock lock(holds().mutex);
    const auto [entry, is_new] = holds().value.try_emplace(stream);
    entry->second.steps.insert(entry->second.steps.end(), steps.begin(), steps.end());
    if (is_new) ++detail::g_held_streams;
  }
  if (any_stream_is_held()) launch_ready_steps();  // Ours may have recorded what others wait for.
}

bool is_held(c10::Stream stream) {
  if (!any_stream_is_held()) return false;
  const std::scoped_lock lock(holds().mutex);
  const auto found = holds().value.find(stream);
  return found != holds().value.end() && found->second.launcher != std::this_thread::get_id();
}

void wait_for_release(const std::function<bool()>& released) {
  if (released()) return;
  const Clock::time_point deadline = Clock::now() + kPatience;
  wait_interruptibly({}, [&](Clock::time_point /*until*/) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    return released() || Clock::now() > deadline;
  });
  if (released()) return;
  fail(ErrorCode::kTimeout, "the stream has waited ", kPatience.count(),
       " s for an ExternalEvent. Record it, or call the graph's update(), before using the stream "
       "again");
}

void wait_while_held(c10::Stream stream) {
  wait_for_release([&] { return !is_held(stream); });
}

void wait_while_any_is_held(int device) {
  if (!any_stream_is_held()) return;
  wait_for_release([&] {
    const std::scoped_lock lock(holds().mutex);
    return std::ranges::none_of(
        holds().value, [&](const auto& entry) { return entry.first.device_index() == device; });
  });
}

}  // namespace anynpu::backend
