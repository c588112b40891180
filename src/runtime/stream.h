#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>

#include "runtime/export.h"
#include "runtime/faults.h"

namespace anynpu {

// How long a wait may take; empty for no limit. Running out throws ErrorCode::kTimeout.
using Timeout = std::optional<std::chrono::milliseconds>;

class HostStream;

// Work on a stream runs in order, and may run after the call that launched it has returned.
// Every method is thread-safe. A stream's address is its handle in the C API and in Python.
class ANYNPU_API Stream {
 public:
  explicit Stream(int device) : device_(device) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  int device() const { return device_; }
  Lineage& lineage() { return lineage_; }

  // Null on the cuda engine.
  virtual HostStream* as_host() { return nullptr; }
  // The cudaStream_t. Null on the host engine, and for CUDA's default stream.
  virtual void* native() const { return nullptr; }

  // Whether all work launched so far is done.
  virtual bool query() = 0;
  // Waits for the work launched so far. Its faults are left for a later synchronize().
  virtual void wait(Timeout timeout = {}) = 0;
  // Waits, then throws the first fault of that work or of work that it depends on, once.
  void synchronize(Timeout timeout = {});
  // At exit: waits for the work that may still run (see exit.h).
  virtual void settle() = 0;

  // Either side may be device or host memory, and must stay valid until the work is done.
  virtual void copy(void* dst, const void* src, size_t bytes) = 0;
  virtual void fill(void* dst, uint8_t value, size_t bytes) = 0;
  // Delays this stream only.
  virtual void sleep(std::chrono::nanoseconds duration) = 0;

 private:
  int device_;
  Lineage lineage_;
};

// A point in a stream's work. One that was never recorded counts as complete. Recording again
// does not affect waits that have begun, and an event may be destroyed while it is pending.
class ANYNPU_API Event {
 public:
  Event() = default;
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  virtual ~Event() = default;

  void record(Stream& stream);
  // Makes later work on `stream` wait for the latest record. The caller does not wait.
  void block(Stream& stream);
  virtual bool query() = 0;
  // As a stream's, for the work before the latest record.
  virtual void wait(Timeout timeout = {}) = 0;
  void synchronize(Timeout timeout = {});
  // Throws unless both events were created with timing, were recorded and are complete.
  virtual double milliseconds_since(Event& start) = 0;

 protected:
  static void check_timed_event(bool timing, bool recorded, bool complete);

 private:
  virtual void record_on(Stream& stream) = 0;
  virtual void hold_back(Stream& stream) = 0;

  Past past();

  std::mutex past_mutex_;
  Past past_;
};

// Makes later work on `later` wait for the work that is on `earlier` now.
ANYNPU_API void order_after(Stream& later, Stream& earlier);

}  // namespace anynpu
