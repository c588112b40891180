#include "runtime/memory/device_memory.h"

#include <array>
#include <chrono>
#include <cmath>
#include <mutex>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/findings.h"
#include "runtime/host/host_stream.h"
#include "runtime/memory/shared_blocks.h"
#include "runtime/memory_setting.h"
#include "runtime/rule_table.h"
#include "runtime/stream_registry.h"

namespace anynpu {
namespace {

// Freed blocks stay in use while queued work holds them. Beyond this many bytes, a producer that
// needs a new segment waits for its stream instead.
constexpr uint64_t kMaxBacklogBytes = 256 << 20;
constexpr size_t kHistoryFrames = 32;

std::array<std::atomic<DeviceMemory*>, kMaxDevices> g_devices{};

// What new devices start from. Its mutex also covers making one.
struct Defaults {
  std::mutex mutex;
  AllocatorConfig config;
};

Defaults& defaults() {
  static Defaults values;
  return values;
}

bool is_small(const DeviceMemory::Charge& charge) { return charge.block <= kSmallBlockBytes; }

// Undoes format_bytes(), as nearly as its digits allow. CUDA's allocator gives a request only so.
double parse_bytes(std::string_view text) {
  const std::vector<std::string_view> words = split(text, ' ');
  if (words.size() != 2 || words[1].empty()) return 0;
  const size_t unit = std::string_view("KMGT").find(words[1].front());
  const int shift = unit == std::string_view::npos ? 0 : 10 * (static_cast<int>(unit) + 1);
  return std::ldexp(parse_real(words[0]).value_or(0), shift);
}

}  // namespace

DeviceMemory& DeviceMemory::of(int device) {
  check_device(device);
  if (g_devices[device] == nullptr) {
    const std::scoped_lock lock(defaults().mutex);
    if (g_devices[device] == nullptr)
      g_devices[device] = new DeviceMemory(device, defaults().config);
  }
  return *g_devices[device];
}

std::vector<DeviceMemory*> DeviceMemory::in_use() {
  std::vector<DeviceMemory*> devices(g_devices.begin(), g_devices.end());
  std::erase(devices, nullptr);
  return devices;
}

void DeviceMemory::configure(const AllocatorConfig& config) {
  const std::scoped_lock defaults_lock(defaults().mutex);
  defaults().config = config;
  for (DeviceMemory* memory : in_use()) {
    const std::scoped_lock lock(memory->mutex_);
    if (config.memory_fraction != memory->config_.memory_fraction) {
      memory->fraction_ = config.memory_fraction;
    }
    memory->config_ = config;
  }
}

DeviceMemory::DeviceMemory(int device, const AllocatorConfig& config)
    : device_(device),
      capacity_(device_capacity(device)),
      config_(config),
      cache_({.allocate = [device, source = &engine()](
                              size_t bytes) { return source->allocate(device, bytes); },
              .free =
                  [device, source = &engine()](void* segment, size_t bytes) {
                    unshare_segment(segment, bytes);
                    source->free(device, segment, bytes);
                  }},
             config_) {
  fraction_ = config_.memory_fraction;
}

DeviceMemory::Charge DeviceMemory::charge(const void* address, size_t bytes) {
  if (bytes == 0) return {};
  std::vector<StackFrame> frames;
  if (history_frames_.load(std::memory_order_relaxed)) frames = hooks().stack(kHistoryFrames);
  {
    const std::scoped_lock lock(mutex_);
    const Charge charge{.address = address, .requested = bytes, .block = config_.block_size(bytes)};
    if (stats_.allocated.total_bytes() + charge.block <= limit()) {
      stats_.allocated.add(is_small(charge), charge.block);
      stats_.requested.add(is_small(charge), bytes);
      if (charge.block >= config_.max_split_bytes) stats_.oversize.add(false, charge.block);
      if (max_history_ > 0) remember(true, charge, std::move(frames));
      return charge;
    }
  }
  fail_out_of_memory(format_bytes(bytes));
}

void DeviceMemory::refund(const Charge& charge) noexcept {
  if (charge.requested == 0) return;
  const std::scoped_lock lock(mutex_);
  stats_.allocated.remove(is_small(charge), charge.block);
  stats_.requested.remove(is_small(charge), charge.requested);
  if (charge.block >= config_.max_split_bytes && stats_.oversize.total_bytes() >= charge.block) {
    stats_.oversize.remove(false, charge.block);
  }
  if (max_history_ > 0) remember(false, charge, {});
}

void* DeviceMemory::allocate(size_t bytes, Stream& stream) {
  if (bytes > limit()) fail_out_of_memory(format_bytes(bytes));
  bool backlog = false;
  {
    const std::scoped_lock lock(mutex_);
    if (void* block = cache_.allocate_cached(bytes)) return block;
    backlog =
        cache_.stats().active.total_bytes() > stats_.allocated.total_bytes() + kMaxBacklogBytes;
  }
  const bool may_wait = !on_worker_thread();
  if (const HostStream* host = stream.as_host(); backlog && may_wait && host != nullptr) {
    host->queue()->wait(host->queue()->last_ticket());
  }
  if (void* block = try_allocate(bytes)) return block;

  // Queued work may hold what we need, and other devices' caches share the machine with ours.
  if (may_wait) drain_device(device_);
  collect_shared_blocks();
  for (DeviceMemory* memory : in_use()) memory->release_cached();
  {
    const std::scoped_lock lock(mutex_);
    ++stats_.retries;
  }
  if (void* block = try_allocate(bytes)) return block;
  fail_out_of_memory(format_bytes(bytes));
}

bool DeviceMemory::free(void* address) noexcept {
  for (const std::atomic<DeviceMemory*>& slot : g_devices) {
    DeviceMemory* memory = slot;
    if (memory == nullptr) continue;
    const std::scoped_lock lock(memory->mutex_);
    if (memory->cache_.free(address)) return true;
  }
  return false;
}

void DeviceMemory::fail_out_of_memory(const std::string& request) {
  uint64_t allocated = 0;
  {
    const std::scoped_lock lock(mutex_);
    ++stats_.failures;
    if (config_.counts_rejections && fraction_ < 1) ++stats_.rejections;
    allocated = stats_.allocated.total_bytes();
  }
  // A failure that is only this machine's, or the user's own limit, says nothing about the chip.
  const uint64_t on_chip = settings().chip.memory_bytes;
  if (allocated + parse_bytes(request) >= 0.995 * on_chip && applies(rules::kDeviceMemory)) {
    report_rule(rules::kDeviceMemory, concat(request, " asked for, with ", format_bytes(allocated),
                                             " of ", format_bytes(on_chip), " in use"));
  }
  std::string limiter = memory_setting() ? "ANYNPU_MEMORY sets" : "this machine can give";
  if (capacity_ == on_chip) limiter = concat("an ", settings().chip.name, " has");
  fail(ErrorCode::kMemory, "NPU out of memory. Tried to allocate ", request, " (NPU ", device_,
       "; ", format_bytes(capacity_), " total capacity, which is what ", limiter, "; ",
       format_bytes(allocated), " already allocated; ",
       format_bytes(engine().memory_info(device_).free), " free on this machine",
       fraction_ < 1 ? concat("; ", format_bytes(limit()), " allowed") : "", ")");
}

void DeviceMemory::release_cached() {
  const std::scoped_lock lock(mutex_);
  cache_.release_free_segments();
}

AllocatorConfig DeviceMemory::config() {
  const std::scoped_lock lock(mutex_);
  return config_;
}

DeviceMemory::Stats DeviceMemory::stats() {
  const std::scoped_lock lock(mutex_);
  stats_.cache = cache_.stats();
  return stats_;
}

void DeviceMemory::reset(void (Counter::*reset_counter)()) {
  const std::scoped_lock lock(mutex_);
  BlockCache::Stats& cache = cache_.stats();
  for (Usage* usage : {&stats_.allocated, &stats_.requested, &stats_.oversize, &cache.reserved,
                       &cache.active, &cache.inactive_split, &cache.oversize}) {
    usage->reset(reset_counter);
  }
  if (reset_counter == &Counter::reset_accumulated) {
    stats_.retries = stats_.failures = stats_.rejections = 0;
  }
}

std::vector<BlockCache::SegmentInfo> DeviceMemory::segments() {
  const std::scoped_lock lock(mutex_);
  return cache_.segments();
}

void DeviceMemory::record_history(size_t max_entries, bool with_frames) {
  const std::scoped_lock lock(mutex_);
  max_history_ = max_entries;
  history_frames_ = max_entries > 0 && with_frames;
  while (history_.size() > max_history_) history_.pop_front();
}

std::vector<DeviceMemory::HistoryEntry> DeviceMemory::history() {
  const std::scoped_lock lock(mutex_);
  return {history_.begin(), history_.end()};
}

uint64_t DeviceMemory::limit() const {
  return static_cast<uint64_t>(static_cast<double>(capacity_) * fraction_);
}

void* DeviceMemory::try_allocate(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  return cache_.allocate(bytes, limit());
}

void DeviceMemory::remember(bool is_allocation, const Charge& charge,
                            std::vector<StackFrame> frames) {
  if (history_.size() == max_history_) history_.pop_front();
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  history_.push_back({.is_allocation = is_allocation,
                      .charge = charge,
                      .time_us = std::chrono::duration_cast<std::chrono::microseconds>(now).count(),
                      .frames = std::move(frames)});
}

}  // namespace anynpu
