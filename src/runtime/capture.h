#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string_view>

#include "runtime/export.h"
#include "runtime/stream.h"

// While a stream belongs to a capture, work that is launched on it does not run. A host stream
// hands it to the capture; a CUDA stream is being captured by CUDA itself.
namespace anynpu {

class ANYNPU_API Capture {
 public:
  Capture() = default;
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  virtual ~Capture() = default;

  // `work` will run once for each replay. `name` is in static storage.
  virtual void record(std::string_view name, std::function<void()> work) = 0;
  // Keeps `owner` alive for all replays.
  virtual void retain(std::shared_ptr<void> owner) = 0;

  // Captured kernels report under this source, and a stream that has launched a replay follows it.
  uint64_t source() const { return source_; }
  Past replayed() const { return {.own = {.source = source_, .serial = UINT64_MAX}}; }

 private:
  const uint64_t source_ = new_source();
};

// Null takes the stream out of its capture.
ANYNPU_API void set_capture(Stream& stream, Capture* capture);

namespace detail {
ANYNPU_API extern std::atomic<int> g_capturing_streams;
ANYNPU_API Capture* find_capture(const Stream* stream);
}  // namespace detail

inline bool any_stream_captures() {
  return detail::g_capturing_streams.load(std::memory_order_relaxed) != 0;
}

inline Capture* capture_of(const Stream& stream) {
  return any_stream_captures() ? detail::find_capture(&stream) : nullptr;
}

// For what needs the results of the stream's work. The capture can go on after the error.
ANYNPU_API void refuse_in_capture(const Stream& stream, std::string_view what);

// Ends a launch: waits for it under ASCEND_LAUNCH_BLOCKING, unless it was captured.
ANYNPU_API void synchronize_if_blocking(Stream& stream);

}  // namespace anynpu
