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

  // Whether work launched now would run on the calling thread: this is the default stream and it is
  // idle, launches are blocking, or the thread has the stream's turn.
  bool ready_for_caller() const;

  // Runs `work` after everything launched before it. `name` must outlive the process's streams:
  // it labels an error that queued work throws.
  template <class Work>
  void launch(std::string_view name, Work&& work);

  // Keeps `owner` alive until the work launched so far is done. Never waits.
  void retain(std::shared_ptr<void> owner);

  const std::shared_ptr<WorkQueue>& queue() const { return queue_; }

  HostStream* as_host() override { return this; }
  bool query() override;
  void wait(Timeout timeout = {}) override;
  void settle() override { queue_->settle(); }
  void copy(void* dst, const void* src, size_t bytes) override;
  void fill(void* dst, uint8_t value, size_t bytes) override;
  void sleep(std::chrono::nanoseconds duration) override;

 private:
  friend class Turn;

  bool is_blocking() const;
  void throw_reports();

  bool is_default_;
  std::shared_ptr<WorkQueue> queue_;
};

// While a thread has a stream's turn, it does the stream's work itself, and what other threads
// launch comes after. Turns nest. On the cuda engine they are always to be had, and mean nothing.
class ANYNPU_API Turn {
 public:
  // Takes the turn if the stream is ready_for_caller().
  explicit Turn(Stream& stream) : stream_(stream.as_host()) {
    if (stream_ != nullptr) try_to_take();
  }

  explicit operator bool() const { return stream_ == nullptr || place_.held(); }

  // Takes it in any case, after the work launched so far, whose first fault it throws.
  void await();

 private:
  void try_to_take();

  HostStream* stream_;
  WorkQueue::Place place_;
};

template <class Work>
void HostStream::launch(std::string_view name, Work&& work) {
  if (const Turn turn(*this); turn) {
    work();
    throw_reports();
  } else {
    queue_->push(name, std::forward<Work>(work));
  }
}

// On either engine, a HostStream that synchronising the device waits for. It is for work that a
// library does beside the streams, such as communication.
ANYNPU_API std::shared_ptr<Stream> create_host_stream(int device);

}  // namespace anynpu
