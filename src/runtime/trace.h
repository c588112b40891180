#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "runtime/byte_ranges.h"
#include "runtime/export.h"
#include "runtime/findings.h"
#include "runtime/stream.h"

// What a program asks of the device, as it asks. Front ends tell of what Ascend would do too; the
// engines' own waits and copies stay out, so a trace depends on neither the engine nor timing.
namespace anynpu::trace {

// One allocation of device memory or of pinned host memory.
struct Block {
  static constexpr int kPinned = -1;

  const void* owner;  // Tells it from an alias at the same address. Null if its end is not traced.
  const void* address;
  size_t bytes;
  int device;  // Or kPinned.
};

struct Access {
  Block block;
  ByteRanges bytes;
  bool writes;
  bool indexed = false;  // Only some of the bytes: which, depends on an index or a mask.
};

struct Launch {
  std::string_view name;
  Stream* stream;  // Null for what the host does by itself, at once.
  const Site* site;
  std::span<const Access> accesses;
};

// Called on the thread that asks, with no lock held. Only launched() may throw. Events and graphs
// are known by any address that is theirs alone.
class ANYNPU_API Observer {
 public:
  virtual ~Observer() = default;

  virtual void operator_started(std::string_view /*name*/) {}
  virtual void operator_finished(std::string_view /*name*/) {}
  virtual void launched(const Launch& /*launch*/) {}

  // The streams are those that are current on the block's device. Pinned memory has none.
  virtual void allocated(const Block& /*block*/, Stream& /*stream*/) {}
  virtual void freed(const Block& /*block*/, const Stream* /*current*/) {}
  virtual void stream_recorded(const Block& /*block*/, Stream& /*stream*/) {}
  virtual void stream_erased(const Block& /*block*/, Stream& /*stream*/) {}

  // A query that says "done" counts as a synchronisation.
  virtual void stream_created(Stream& /*stream*/) {}
  virtual void stream_synchronized(Stream& /*stream*/) {}
  virtual void device_synchronized(int /*device*/) {}

  virtual void event_created(const void* /*event*/) {}
  virtual void event_recorded(const void* /*event*/, Stream& /*stream*/) {}
  virtual void event_waited(const void* /*event*/, Stream& /*stream*/) {}
  virtual void event_synchronized(const void* /*event*/) {}
  virtual void event_destroyed(const void* /*event*/) {}

  virtual void capture_began(const void* /*graph*/, Stream& /*stream*/) {}
  virtual void capture_ended(const void* /*graph*/) {}
  virtual void graph_replayed(const void* /*graph*/, Stream& /*stream*/) {}
  virtual void graph_destroyed(const void* /*graph*/) {}
};

// Observers are called in the order of their slots, and never destroyed. Null empties a slot.
enum class Slot : uint8_t { kCallbacks, kMemoryUse, kSanitizer, kPinnedMemory };
ANYNPU_API void set_observer(Slot slot, Observer* observer);

namespace detail {
ANYNPU_API extern std::atomic<bool> g_observed;
ANYNPU_API extern std::array<std::atomic<Observer*>, 4> g_observers;
}  // namespace detail

// In this scope, the calling thread does an engine's own work: only memory's coming and going is
// traced.
class ANYNPU_API Unseen {
 public:
  Unseen();
  Unseen(const Unseen&) = delete;
  Unseen& operator=(const Unseen&) = delete;
  ~Unseen();

  static bool in_force();
};

inline bool observed() { return detail::g_observed.load(std::memory_order_relaxed); }

// The one test on the fast paths.
inline bool active() { return observed() && !Unseen::in_force(); }

template <class Method, class... Arguments>
void notify_even_if_unseen(Method method, Arguments&&... arguments) {
  for (Observer* observer : detail::g_observers) {
    if (observer != nullptr) (observer->*method)(arguments...);
  }
}

// As in `notify(&Observer::event_recorded, event, stream)`.
template <class Method, class... Arguments>
void notify(Method method, Arguments&&... arguments) {
  if (active()) [[unlikely]] {
    notify_even_if_unseen(method, arguments...);
  }
}

// Tells that later work on one stream waits for the work so far on another.
ANYNPU_API void order_after(Stream& later, Stream& earlier);

}  // namespace anynpu::trace
