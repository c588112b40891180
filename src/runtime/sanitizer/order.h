#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "runtime/stream.h"

namespace anynpu::sanitizer {

// Happens-before order between streams and the host, by vector clocks. Not thread-safe.
//
// A stream's epoch ends whenever somebody notes how far it has got. Its clock holds, for every
// stream, the last epoch that its new work comes after. The host has one clock for all its threads,
// and all new work comes after that too.
class Order {
 public:
  // Streams are numbered in the order of their first use.
  using Lane = uint32_t;

  struct Moment {
    Lane lane;
    uint64_t epoch;
    bool operator==(const Moment&) const = default;
  };

  Lane lane_of(Stream& stream);
  bool knows(Lane lane) const { return lane < lanes_.size(); }
  Stream& stream_of(Lane lane) const { return *lanes_[lane].stream; }
  int device_of(Lane lane) const { return lanes_[lane].device; }
  // 0 for a default stream; the others of a device count from 1.
  int number_of(Lane lane) const { return lanes_[lane].number; }

  Moment now(Lane lane) const { return {.lane = lane, .epoch = lanes_[lane].clock[lane]}; }
  // Whether the host knows that the work at that moment is done.
  bool is_done(Moment moment) const { return has_reached(host_, moment); }
  // Whether it comes before any new work on the lane.
  bool precedes(Moment moment, Lane lane) const {
    return has_reached(lanes_[lane].clock, moment) || is_done(moment);
  }

  void record(const void* event, Lane lane);
  void wait(const void* event, Lane lane);
  void forget(const void* event) { events_.erase(event); }

  void synchronize_event(const void* event);
  void synchronize_lane(Lane lane) { join(host_, end_epoch(lane)); }
  void synchronize_device(int device);

  // The graph that takes the lane's new work, or null. Events spread a capture to other lanes.
  const void* capture_of(Lane lane) const { return lanes_[lane].graph; }
  void begin_capture(const void* graph, Lane lane);
  void end_capture(const void* graph);

 private:
  using Clock = std::vector<uint64_t>;  // By lane; 0 beyond its end.

  struct LaneState {
    Stream* stream;
    int device;
    int number;
    Clock clock;
    const void* graph = nullptr;
  };

  struct EventState {
    Clock clock;
    std::weak_ptr<const void*> graph;  // Expires with the capture.
  };

  static bool has_reached(const Clock& clock, Moment moment) {
    return moment.lane < clock.size() && moment.epoch <= clock[moment.lane];
  }
  static void join(Clock& clock, const Clock& other);
  Clock end_epoch(Lane lane);

  std::unordered_map<const Stream*, Lane> lane_numbers_;
  std::vector<LaneState> lanes_;
  std::unordered_map<const void*, EventState> events_;
  std::unordered_map<const void*, std::shared_ptr<const void*>> captures_;
  Clock host_;
};

}  // namespace anynpu::sanitizer
