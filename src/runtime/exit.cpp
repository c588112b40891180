#include "runtime/exit.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>

#include "runtime/devices.h"
#include "runtime/faults.h"
#include "runtime/status.h"
#include "runtime/stream_registry.h"

namespace anynpu {
namespace {

std::atomic<Phase> g_phase{Phase::kRunning};

void enter(Phase next) {
  g_phase = next;
  tell_kernels_of_exit(next != Phase::kRunning);
}

void settle_streams(Phase next) {
  enter(next);
  if (is_forked_child() && engine_kind() == EngineKind::kCuda) return;
  for (const std::shared_ptr<Stream>& stream : all_streams()) {
    try {
      stream->settle();
    } catch (const Error& error) {
      post_fault(new_launch(stream->lineage().source()), error);
    }
  }
}

void at_exit(int status, void* /*unused*/) {
  if (g_phase == Phase::kStopped) return;
  const int outcome = finish_work(status);
  settle_streams(Phase::kStopped);
  // glibc allows this in a handler, and still runs the others.
  if (outcome != status) std::exit(outcome);  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace

Phase phase() noexcept { return g_phase; }

void finish_work_at_exit() { on_exit(at_exit, nullptr); }

int finish_work(int status) {
  if (status == 0) {
    settle_streams(Phase::kFinishing);
    enter(Phase::kRunning);
  }
  std::set<std::string> shown;
  for (const Error& error : take_own_faults()) {
    if (status == 0) status = EXIT_FAILURE;
    if (shown.size() >= 10 || !shown.insert(error.message()).second) continue;
    std::fprintf(stderr, "[anynpu] error in work that was never waited for: %s\n", error.what());
  }
  return status;
}

}  // namespace anynpu
