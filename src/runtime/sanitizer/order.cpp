#include "runtime/sanitizer/order.h"

#include <algorithm>

#include "runtime/stream_registry.h"

namespace anynpu::sanitizer {

Order::Lane Order::lane_of(Stream& stream) {
  const auto [found, is_new] = lane_numbers_.try_emplace(&stream, lanes_.size());
  if (is_new) {
    const int device = stream.device();
    const auto side_streams = std::ranges::count_if(
        lanes_, [&](const LaneState& lane) { return lane.device == device && lane.number > 0; });
    Clock clock(lanes_.size() + 1);
    clock.back() = 1;
    lanes_.push_back(
        {.stream = &stream,
         .device = device,
         .number = &stream == &default_stream(device) ? 0 : static_cast<int>(side_streams) + 1,
         .clock = std::move(clock)});
  }
  return found->second;
}

void Order::record(const void* event, Lane lane) {
  const void* graph = lanes_[lane].graph;
  events_[event] = {.clock = end_epoch(lane),
                    .graph = graph != nullptr ? captures_.at(graph) : nullptr};
}

void Order::wait(const void* event, Lane lane) {
  const auto found = events_.find(event);
  if (found == events_.end()) return;
  if (const auto graph = found->second.graph.lock()) {
    lanes_[lane].graph = *graph;
  } else {
    join(lanes_[lane].clock, found->second.clock);
  }
}

void Order::synchronize_event(const void* event) {
  if (const auto found = events_.find(event); found != events_.end()) {
    join(host_, found->second.clock);
  }
}

void Order::synchronize_device(int device) {
  for (Lane lane = 0; lane < lanes_.size(); ++lane) {
    if (lanes_[lane].device == device) synchronize_lane(lane);
  }
}

void Order::begin_capture(const void* graph, Lane lane) {
  lanes_[lane].graph = graph;
  captures_[graph] = std::make_shared<const void*>(graph);
}

void Order::end_capture(const void* graph) {
  for (LaneState& lane : lanes_) {
    if (lane.graph == graph) lane.graph = nullptr;
  }
  captures_.erase(graph);
}

void Order::join(Clock& clock, const Clock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t lane = 0; lane < other.size(); ++lane)
    clock[lane] = std::max(clock[lane], other[lane]);
}

Order::Clock Order::end_epoch(Lane lane) {
  Clock reached = lanes_[lane].clock;
  ++lanes_[lane].clock[lane];
  return reached;
}

}  // namespace anynpu::sanitizer
