#pragma once

#include <functional>

#include "runtime/export.h"

// Stops the host engine for a moment, so that pages can be replaced under its memory.
namespace anynpu {

class WorkQueue;

// Calls `change` while no work of any stream is running. One thread at a time.
void while_paused(const std::function<void()>& change);

// Called before each piece of a queue's work. Returns when there is no pause.
void sit_out_pause(const WorkQueue& queue);

// For work that only waits, and so need not hold up a pause.
void rest(const WorkQueue& queue, const std::function<void()>& wait);

// Keeps a pause from beginning, for a thread that writes device memory without a stream's turn.
class ANYNPU_API OutOfTurn {
 public:
  OutOfTurn();
  OutOfTurn(const OutOfTurn&) = delete;
  OutOfTurn& operator=(const OutOfTurn&) = delete;
  ~OutOfTurn();
};

}  // namespace anynpu
