#include "runtime/host/host_stream.h"

#include <cstring>

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/host/pages.h"
#include "runtime/host/parallel.h"
#include "runtime/settings.h"
#include "runtime/status.h"
#include "runtime/stream_registry.h"

namespace anynpu {
namespace {

constexpr int64_t kBytesPerThread = 1 << 20;

void copy_bytes(char* dst, const char* src, size_t bytes) {
  if (std::less<>()(dst, src + bytes) && std::less<>()(src, dst + bytes)) {
    std::memmove(dst, src, bytes);
    return;
  }
  parallel_for(static_cast<int64_t>(bytes), kBytesPerThread, [=](int64_t begin, int64_t end) {
    std::memcpy(dst + begin, src + begin, end - begin);
  });
}

}  // namespace

HostStream::HostStream(int device, bool is_default)
    : Stream(device), is_default_(is_default), queue_(std::make_shared<WorkQueue>(*this)) {}

HostStream::~HostStream() { queue_->close(); }

bool HostStream::is_blocking() const {
  return settings().launch_blocking && capture_of(*this) == nullptr;
}

bool HostStream::ready_for_caller() const {
  return (is_default_ && queue_->idle()) || is_blocking() ||
         (queue_->held_by_caller() && capture_of(*this) == nullptr);
}

void HostStream::throw_reports() {
  if (has_fresh_reports() || (any_fault() && is_blocking())) throw_faults(lineage().past());
}

void HostStream::retain(std::shared_ptr<void> owner) {
  if (Capture* capture = capture_of(*this)) capture->retain(owner);
  queue_->retain(std::move(owner));
}

bool HostStream::query() { return queue_->idle() && capture_of(*this) == nullptr; }

void HostStream::wait(Timeout timeout) { queue_->wait(queue_->last_ticket(), timeout); }

void HostStream::copy(void* dst, const void* src, size_t bytes) {
  if (bytes == 0) return;
  launch("memcpy",
         [=] { copy_bytes(static_cast<char*>(dst), static_cast<const char*>(src), bytes); });
}

void HostStream::fill(void* dst, uint8_t value, size_t bytes) {
  if (bytes == 0) return;
  launch("memset", [=] {
    if (value == 0) return zero_bytes(dst, bytes);
    parallel_for(static_cast<int64_t>(bytes), kBytesPerThread, [=](int64_t begin, int64_t end) {
      std::memset(static_cast<char*>(dst) + begin, value, end - begin);
    });
  });
}

// Always queued, as its purpose is to keep the stream busy while the caller goes on.
void HostStream::sleep(std::chrono::nanoseconds duration) {
  queue_->push("sleep", [duration] { sleep_in_task(duration); });
  synchronize_if_blocking(*this);
}

void Turn::try_to_take() {
  if (stream_->is_default_ && place_.try_take(*stream_->queue_)) return;
  if (stream_->is_blocking() ||
      (stream_->queue_->held_by_caller() && capture_of(*stream_) == nullptr)) {
    await();
  }
}

void Turn::await() {
  if (*this) return;
  refuse_in_capture(*stream_, "synchronizing");
  const Past awaited = stream_->lineage().past();
  place_.take(*stream_->queue_);
  throw_faults(awaited);
}

std::shared_ptr<Stream> create_host_stream(int device) {
  check_device(device);
  return enrol_stream(std::make_unique<HostStream>(device, /*is_default=*/false));
}

}  // namespace anynpu
