#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "runtime/export.h"
#include "runtime/host/work_queue.h"
#include "runtime/stream.h"

namespace anynpu {

// A queue with a worker thread, which starts on first need.
class ANYNPU_API HostStream final : public Stream {
 public:
  HostStream(int device, bool is_default);
  ~HostStream() override;

  // True if work launched now belongs on the calling thread: this is the default stream and its
  // queue is empty, or launches are blocking (then this waits for the queue).
  bool ready_for_caller();

  // Runs `work` after everything launched before it. `name` must outlive the process's streams:
  // it labels an error that queued work throws.
  template <class Work>
  void launch(std::string_view name, Work&& work) {
    if (ready_for_caller()) {
      work();
    } else {
      queue_->push(name, std::forward<Work>(work));
    }
  }

  // Keeps `owner` alive until the work launched so far is done. Never waits.
  void retain(std::shared_ptr<void> owner);

  const std::shared_ptr<WorkQueue>& queue() const { return queue_; }

  HostStream* as_host() override { return this; }
  bool query() override;
  void synchronize(Timeout timeout = {}) override;
  void copy(void* dst, const void* src, size_t bytes) override;
  void fill(void* dst, uint8_t value, size_t bytes) override;
  void sleep(std::chrono::nanoseconds duration) override;

 private:
  bool is_default_;
  std::shared_ptr<WorkQueue> queue_;
};

}  // namespace anynpu
