#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "runtime/export.h"
#include "runtime/fork.h"
#include "runtime/hooks.h"
#include "runtime/memory/block_cache.h"
#include "runtime/memory/stats.h"
#include "runtime/stream.h"

namespace anynpu {

// The memory of one virtual device, as a framework's caching allocator sees it. Thread-safe.
//
// Tensors are charged to the device on both engines, which gives the statistics and the limit of
// the chip. The host engine also takes the bytes from here; on the cuda engine they come from the
// framework's own CUDA allocator.
class ANYNPU_API DeviceMemory {
 public:
  struct Stats {
    Usage allocated;  // Tensors, at the size of their blocks on the chip.
    Usage requested;  // The same, unrounded.
    Usage oversize;
    BlockCache::Stats cache;
    int64_t retries = 0;
    int64_t failures = 0;
    int64_t rejections = 0;
  };

  struct Charge {
    const void* address = nullptr;
    size_t requested = 0;
    size_t block = 0;
  };

  struct HistoryEntry {
    bool is_allocation;
    Charge charge;
    int64_t time_us;
    std::vector<StackFrame> frames;
  };

  // Lives as long as the process.
  static DeviceMemory& of(int device);
  // Those that of() has made. Looking at any other would set up its GPU.
  static std::vector<DeviceMemory*> in_use();
  // Applies to all devices, present and future.
  static void configure(const AllocatorConfig& config);

  int device() const { return device_; }

  // Both throw ErrorCode::kMemory if the device is full, and change nothing then.
  Charge charge(const void* address, size_t bytes);
  void* allocate(size_t bytes, Stream& stream);

  void refund(const Charge& charge) noexcept;
  // False if no device's allocate() gave out this address.
  static bool free(void* address) noexcept;

  // Counts a failure, and throws ErrorCode::kMemory with the device's figures.
  [[noreturn]] void fail_out_of_memory(const std::string& request);

  void release_cached();
  AllocatorConfig config();

  uint64_t capacity() const { return capacity_; }
  double fraction() const { return fraction_; }
  void set_fraction(double fraction) { fraction_ = fraction; }

  Stats stats();
  void reset(void (Counter::*reset_counter)());
  std::vector<BlockCache::SegmentInfo> segments();

  // Keeps the latest `max_entries` charges and refunds; 0 stops and forgets.
  void record_history(size_t max_entries, bool with_frames);
  std::vector<HistoryEntry> history();

 private:
  DeviceMemory(int device, const AllocatorConfig& config);

  uint64_t limit() const;
  void* try_allocate(size_t bytes);
  void remember(bool is_allocation, const Charge& charge, std::vector<StackFrame> frames);

  const int device_;
  const uint64_t capacity_;
  std::atomic<double> fraction_{1};
  std::atomic<bool> history_frames_{false};

  AllocatorConfig config_;
  BlockCache cache_;
  Stats stats_;
  size_t max_history_ = 0;
  std::deque<HistoryEntry> history_;
  ForkSafeMutex mutex_;  // Last: it must not be created by a constructor that then throws.
};

}  // namespace anynpu
