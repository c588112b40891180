#include "runtime/sanitizer/sanitizer.h"

#include <algorithm>
#include <ranges>

#include "runtime/devices.h"
#include "runtime/sanitizer/wording.h"

namespace anynpu::sanitizer {
namespace {

const char* address_of(const trace::Block& block) {
  return static_cast<const char*>(block.address);
}

// The arguments of one call often conflict in the same way.
void add_once(std::vector<Finding>& findings, Finding finding) {
  const auto is_same = [&](const Finding& other) {
    return other.rule == finding.rule && std::ranges::equal(other.evidence, finding.evidence, {},
                                                            &Evidence::site, &Evidence::site);
  };
  if (std::ranges::none_of(findings, is_same)) findings.push_back(std::move(finding));
}

}  // namespace

Sanitizer& Sanitizer::get() {
  static auto* const sanitizer = new Sanitizer;
  return *sanitizer;
}

template <class Step>
void Sanitizer::update(const Step& step) {
  if (is_forked_child()) return;
  Findings findings;
  {
    const std::scoped_lock lock(mutex_);
    if constexpr (std::is_invocable_v<Step>) {
      step();
    } else {
      step(findings);
    }
  }
  for (const Finding& finding : findings) report(finding);
}

void Sanitizer::reset() {
  update([&] { state_ = {}; });
}

Sanitizer::Buffers& Sanitizer::buffers_for(const trace::Block& block) {
  return block.device == trace::Block::kPinned ? state_.pinned : state_.on_devices;
}

// By address, as several storages may be made over the same bytes.
Sanitizer::Buffer* Sanitizer::find(const trace::Block& block) {
  Buffers& buffers = buffers_for(block);
  const auto after = buffers.upper_bound(address_of(block));
  if (after == buffers.begin()) return nullptr;
  auto& [begin, buffer] = *std::prev(after);
  return std::less<>()(address_of(block), begin + buffer.block.bytes) ? &buffer : nullptr;
}

Sanitizer::Buffer* Sanitizer::find_or_add(const trace::Block& block) {
  if (Buffer* buffer = find(block)) return buffer;
  if (block.owner == nullptr) return nullptr;
  return &(buffers_for(block)[address_of(block)] = {.block = block, .serial = ++state_.serial});
}

void Sanitizer::launched(const trace::Launch& launch) {
  update([&](Findings& findings) {
    std::optional<Order::Moment> moment;
    if (launch.stream != nullptr) moment = state_.order.now(state_.order.lane_of(*launch.stream));
    const void* graph = moment ? state_.order.capture_of(moment->lane) : nullptr;
    auto name = names_.find(launch.name);
    if (name == names_.end()) name = names_.emplace(launch.name).first;

    for (const trace::Access& access : launch.accesses) {
      Buffer* buffer = find_or_add(access.block);
      if (buffer == nullptr) continue;
      if (graph != nullptr) {
        state_.graphs[graph].push_back({.access = access, .serial = buffer->serial});
      } else {
        check(*buffer, {access.bytes, access.writes, access.indexed, *name, launch.site, moment},
              findings);
      }
    }
  });
}

void Sanitizer::check(Buffer& buffer, Use use, Findings& findings) {
  if (const Use* earlier = buffer.history.find_conflict(use, state_.order)) {
    add_once(findings, describe_conflict(*earlier, use, state_.order));
  }
  if (!use.moment) return;  // The host's own uses come before all later work.
  if (use.writes && buffer.owner == use.moment->lane) check_reuse(buffer, findings);
  buffer.history.add(std::move(use), state_.order);
}

void Sanitizer::check_reuse(const Buffer& buffer, Findings& findings) {
  auto& [frees, places] = state_.early_frees[*buffer.owner];
  while (!frees.empty() && frees.begin()->first < buffer.serial) {
    const auto& [use, place] = frees.begin()->second;
    if (!state_.order.precedes(*use.moment, *buffer.owner)) {
      findings.push_back(describe_early_free(use, *buffer.owner, std::get<0>(place), state_.order));
    }
    places.erase(place);
    frees.erase(frees.begin());
  }
}

void Sanitizer::allocated(const trace::Block& block, Stream& stream) {
  update([&] {
    if (find(block) == nullptr) find_or_add(block)->owner = state_.order.lane_of(stream);
  });
}

// The latest use by each stream that the owner's next allocation would not wait for.
std::vector<Use> Sanitizer::unprotected_uses_of(const Buffer& buffer) const {
  std::vector<Use> uses;
  if (!buffer.owner) return uses;
  const auto& all = buffer.history.uses();
  std::for_each(all.rbegin(), all.rend(), [&](const Use& use) {
    const Order::Lane lane = use.moment->lane;
    const auto is_protected = [&](Order::Lane by) {
      return state_.order.precedes(*use.moment, by);
    };
    if (!is_protected(*buffer.owner) && std::ranges::none_of(buffer.recorded, is_protected) &&
        std::ranges::none_of(uses, [&](const Use& seen) { return seen.moment->lane == lane; })) {
      uses.push_back(use);
    }
  });
  return uses;
}

// Freed bytes go to the next allocation on the stream that allocated them. On the default stream
// and the current one, that may be any line. Another stream often waits before it is used again,
// which FSDP relies on, so there the verdict is left until it is.
void Sanitizer::freed(const trace::Block& block, const Stream* current) {
  std::vector<Use> uses;
  Order::Lane owner = 0;
  update([&] {
    Buffers& buffers = buffers_for(block);
    const auto found = buffers.find(address_of(block));
    if (found == buffers.end() || found->second.block.owner != block.owner) return;
    uses = unprotected_uses_of(found->second);
    owner = found->second.owner.value_or(0);
    buffers.erase(found);
  });
  if (uses.empty()) return;

  const Site* site = current_site();
  update([&](Findings& findings) {
    for (Use& use : uses) {
      if (!state_.order.knows(std::max(owner, use.moment->lane))) return;  // Reset meanwhile.
      if (state_.order.number_of(owner) == 0 || &state_.order.stream_of(owner) == current) {
        findings.push_back(describe_early_free(use, owner, site, state_.order));
        continue;
      }
      auto& [frees, places] = state_.early_frees[owner];
      const EarlyFrees::Place place(site, use.site, use.moment->lane);
      if (const auto earlier = places.find(place); earlier != places.end()) {
        if (earlier->second->second.use.moment->epoch > use.moment->epoch) continue;
        frees.erase(earlier->second);
      }
      places[place] = frees.insert({state_.serial, {.use = std::move(use), .place = place}});
    }
  });
}

std::vector<Finding> Sanitizer::unprotected_uses() {
  Findings findings;
  update([&] {
    for (const auto& [address, buffer] : state_.on_devices) {
      for (const Use& use : unprotected_uses_of(buffer)) {
        findings.push_back(describe_early_free(use, *buffer.owner, nullptr, state_.order));
      }
    }
  });
  return findings;
}

std::vector<std::pair<Use, Stream*>> Sanitizer::pending_uses(const trace::Block& block,
                                                             size_t most) {
  std::vector<std::pair<Use, Stream*>> pending;
  update([&] {
    const Buffer* buffer = find(block);
    if (buffer == nullptr) return;
    for (const Use& use : std::views::reverse(buffer->history.uses())) {
      if (pending.size() == most) break;
      if (state_.order.is_done(*use.moment)) continue;
      pending.emplace_back(use, &state_.order.stream_of(use.moment->lane));
    }
  });
  return pending;
}

void Sanitizer::report_overwritten(const Use& upload) {
  const Use write{.bytes = upload.bytes,
                  .writes = true,
                  .indexed = false,
                  .op = "an array or pointer, before this line,",
                  .site = current_site(),
                  .moment = std::nullopt};
  update([&](Findings& findings) {
    if (!state_.order.knows(upload.moment->lane)) return;  // Reset meanwhile.
    findings.push_back(describe_conflict(upload, write, state_.order));
  });
}

void Sanitizer::stream_recorded(const trace::Block& block, Stream& stream) {
  update([&] {
    Buffer* buffer = find(block);
    const Order::Lane lane = state_.order.lane_of(stream);
    if (buffer != nullptr && std::ranges::count(buffer->recorded, lane) == 0) {
      buffer->recorded.push_back(lane);
    }
  });
}

void Sanitizer::stream_erased(const trace::Block& block, Stream& stream) {
  update([&] {
    if (Buffer* buffer = find(block)) std::erase(buffer->recorded, state_.order.lane_of(stream));
  });
}

void Sanitizer::stream_synchronized(Stream& stream) {
  update([&] { state_.order.synchronize_lane(state_.order.lane_of(stream)); });
}

void Sanitizer::device_synchronized(int device) {
  update([&] { state_.order.synchronize_device(device); });
}

void Sanitizer::event_recorded(const void* event, Stream& stream) {
  update([&] { state_.order.record(event, state_.order.lane_of(stream)); });
}

void Sanitizer::event_waited(const void* event, Stream& stream) {
  update([&] { state_.order.wait(event, state_.order.lane_of(stream)); });
}

void Sanitizer::event_synchronized(const void* event) {
  update([&] { state_.order.synchronize_event(event); });
}

void Sanitizer::event_destroyed(const void* event) {
  update([&] { state_.order.forget(event); });
}

void Sanitizer::capture_began(const void* graph, Stream& stream) {
  update([&] {
    state_.graphs.erase(graph);
    state_.order.begin_capture(graph, state_.order.lane_of(stream));
  });
}

void Sanitizer::capture_ended(const void* graph) {
  update([&] { state_.order.end_capture(graph); });
}

// A replay is one launch that does all that the capture did, to the blocks that still live.
void Sanitizer::graph_replayed(const void* graph, Stream& stream) {
  const Site* site = current_site();
  update([&](Findings& findings) {
    const Order::Moment moment = state_.order.now(state_.order.lane_of(stream));
    std::vector<Captured>& captured = state_.graphs[graph];
    std::erase_if(captured, [&](const Captured& one) {
      const Buffer* buffer = find(one.access.block);
      return buffer == nullptr || buffer->serial != one.serial;
    });
    for (const auto& [access, serial] : captured) {
      check(*find(access.block),
            {access.bytes, access.writes, access.indexed, "a graph's replay", site, moment},
            findings);
    }
  });
}

void Sanitizer::graph_destroyed(const void* graph) {
  update([&] {
    state_.order.end_capture(graph);
    state_.graphs.erase(graph);
  });
}

}  // namespace anynpu::sanitizer
