#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <functional>
#include <span>
#include <string>

#include "runtime/export.h"

// A replay that reaches an ExternalEvent before its record *holds* its stream: the remaining steps
// are put aside, and the thread that makes the record launches them. So they see the task groups as
// updated by then, and no kernel ever spins on the device. Thread-safe.
namespace anynpu::backend {

struct Step {
  std::string name;
  std::function<void()> launch;  // Finds the stream current. Optional.
  std::function<bool()> ready;   // Optional. Must not block.
};

// Launches the steps, as far as the stream is free and they are ready, and puts the rest aside.
void launch_in_order(c10::Stream stream, std::span<const Step> steps);

namespace detail {
ANYNPU_API extern std::atomic<int> g_held_streams;
}

inline bool any_stream_is_held() {
  return detail::g_held_streams.load(std::memory_order_acquire) != 0;
}

// False for the thread that is launching the stream's steps.
bool is_held(c10::Stream stream);

// Waits for another thread to launch steps. Throws if that does not happen for a long time.
void wait_for_release(const std::function<bool()>& released);
void wait_while_held(c10::Stream stream);
void wait_while_any_is_held(int device);

}  // namespace anynpu::backend
