#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "runtime/export.h"
#include "runtime/sanitizer/history.h"
#include "runtime/sanitizer/order.h"
#include "runtime/trace.h"

namespace anynpu::sanitizer {

// Follows the trace, and reports the hazards of hazards.h. It keeps state for live blocks, events
// and graphs only. Thread-safe; does nothing in a child that was forked after the device was used.
class ANYNPU_API Sanitizer final : public trace::Observer {
 public:
  // The one that front ends put into the trace's slot.
  static Sanitizer& get();

  // Forgets everything. Needed after a gap in the trace.
  void reset();

  // What would be found if every live block were freed now.
  std::vector<Finding> unprotected_uses();

  // The latest uses of a block that the host does not know to be done, each with its stream.
  std::vector<std::pair<Use, Stream*>> pending_uses(const trace::Block& block, size_t most);
  // Reports that the host was found to have changed the bytes of one of them.
  void report_overwritten(const Use& upload);

  void launched(const trace::Launch& launch) override;
  void allocated(const trace::Block& block, Stream& stream) override;
  void freed(const trace::Block& block, const Stream* current) override;
  void stream_recorded(const trace::Block& block, Stream& stream) override;
  void stream_erased(const trace::Block& block, Stream& stream) override;
  void stream_synchronized(Stream& stream) override;
  void device_synchronized(int device) override;
  void event_recorded(const void* event, Stream& stream) override;
  void event_waited(const void* event, Stream& stream) override;
  void event_synchronized(const void* event) override;
  void event_destroyed(const void* event) override;
  void capture_began(const void* graph, Stream& stream) override;
  void capture_ended(const void* graph) override;
  void graph_replayed(const void* graph, Stream& stream) override;
  void graph_destroyed(const void* graph) override;

 private:
  struct Buffer {
    trace::Block block;
    uint64_t serial;                   // Rises with each allocation.
    std::optional<Order::Lane> owner;  // Unknown for memory that is older than the trace.
    std::vector<Order::Lane> recorded;
    History history;
  };
  using Buffers = std::map<const char*, Buffer>;

  // The frees of one stream's memory that are harmless if it waits for the use before it fills new
  // memory. Only the latest counts among those of one place.
  struct EarlyFrees {
    using Place = std::tuple<const Site*, const Site*, Order::Lane>;  // The free's, and the use's.
    struct Free {
      Use use;
      Place place;
    };
    using BySerial = std::multimap<uint64_t, Free>;  // Later buffers may have got the bytes.

    BySerial frees;
    std::map<Place, BySerial::iterator> places;
  };

  struct Captured {
    trace::Access access;
    uint64_t serial;
  };

  struct State {
    Order order;
    Buffers on_devices;
    Buffers pinned;
    uint64_t serial = 0;
    std::map<Order::Lane, EarlyFrees> early_frees;
    std::unordered_map<const void*, std::vector<Captured>> graphs;
  };

  using Findings = std::vector<Finding>;

  // Runs `step` under the lock, then reports what it found.
  template <class Step>
  void update(const Step& step);

  Buffers& buffers_for(const trace::Block& block);
  Buffer* find(const trace::Block& block);
  Buffer* find_or_add(const trace::Block& block);
  void check(Buffer& buffer, Use use, Findings& findings);
  void check_reuse(const Buffer& buffer, Findings& findings);
  std::vector<Use> unprotected_uses_of(const Buffer& buffer) const;

  std::mutex mutex_;
  State state_;
  std::set<std::string, std::less<>> names_;  // Of operators: uses point into it.
};

}  // namespace anynpu::sanitizer
