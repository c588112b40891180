#pragma once

#include <c10/core/Storage.h>

#include <cstdint>
#include <list>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/sanitizer/history.h"
#include "runtime/sanitizer/page_guard.h"
#include "runtime/trace.h"

namespace anynpu::backend {

// Watches pinned memory that the program can reach through an array or a pointer, while copies of
// it are pending. A page is protected only if all its data is pending: a correct program then never
// meets a guard, which a system call would not survive. The rest of an upload is compared with its
// earlier bytes. The work for each call is bounded. Thread-safe.
class ExposedMemory {
 public:
  explicit ExposedMemory(sanitizer::FaultHandler handler) : handler_(handler) {}

  // After a copy or an exposure. May wait briefly for the host engine's workers.
  void watch(const trace::Block& block, const c10::Storage& storage);
  // After a synchronisation.
  void review() { update(nullptr); }
  // A write that the trace knows of is on its way to this block, or to any if that is null.
  void expect_write(const void* block);
  void clear();

 private:
  struct Edge {
    sanitizer::Use upload;
    const char* begin;
    std::string bytes;
  };

  struct Watched {
    trace::Block block;
    c10::Storage storage;  // These two keep guarded pages from being reused.
    c10::Storage twin;
    std::vector<Edge> edges = {};
  };

  void update(const void* only_block);
  // False if nothing is pending.
  bool guard(Watched& watched) const;

  const sanitizer::FaultHandler handler_;
  std::mutex mutex_;
  std::list<Watched> watched_;  // The latest first.
};

}  // namespace anynpu::backend
