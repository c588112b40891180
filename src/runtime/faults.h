#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/error.h"
#include "runtime/export.h"

// A fault is an error of work that has been launched. It is kept, on both engines, until a wait
// that depends on that work throws it. Everything here is thread-safe.
namespace anynpu {

// Names a piece of work. Its source is the stream or the capture that got it, and serial numbers
// grow with time.
struct Launch {
  uint64_t source = 0;
  uint64_t serial = 0;

  bool operator==(const Launch&) const = default;
};

ANYNPU_API uint64_t new_source() noexcept;
ANYNPU_API Launch new_launch(uint64_t source) noexcept;

// The work before some point of a stream: for each source, the launches up to one.
struct Past {
  Launch own;
  std::shared_ptr<const std::vector<Launch>> others;
};

// What a stream's work depends on, as its program asked.
class ANYNPU_API Lineage {
 public:
  uint64_t source() const { return source_; }
  Past past() const;
  // Makes later work depend on that too.
  void follow(const Past& earlier);
  // Drops what an earlier past() knew of other sources, once it is done and has no faults left.
  void forget(const Past& settled);

 private:
  const uint64_t source_ = new_source();
  mutable std::mutex mutex_;
  std::shared_ptr<const std::vector<Launch>> others_;
};

// An `excused` fault, such as the parent process's, does not count at exit.
ANYNPU_API void post_fault(Launch launch, const Error& error, bool excused = false);
// For a fault that the program has been told of in another way.
ANYNPU_API void withdraw_fault(Launch launch);

// Whether any work of the process is known to have failed. Very cheap.
ANYNPU_API bool any_fault() noexcept;

// Takes the faults of work that is done, and throws the first.
ANYNPU_API void throw_faults(const Past& done);

// The first fault of work that is done, unless it had been thrown when `done` was noted.
ANYNPU_API std::optional<Error> find_fault(const Past& done);

std::vector<Error> take_own_faults();

}  // namespace anynpu
