#include "torch/device/allocator.h"

#include <ATen/Context.h>
#include <c10/core/AllocatorConfig.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "runtime/devices.h"
#include "runtime/hooks.h"
#include "runtime/memory/device_memory.h"
#include "runtime/memory/shared_blocks.h"
#include "runtime/stream_registry.h"
#include "torch/device/custom_allocator.h"
#include "torch/device/engine_scope.h"
#include "torch/device/graph_capture.h"
#include "torch/device/host_pool.h"
#include "torch/device/registration.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"

namespace anynpu::backend {
namespace {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;

bool on_cuda() { return engine_kind() == EngineKind::kCuda; }
c10::DeviceAllocator& cuda_allocator() { return *c10::getDeviceAllocator(c10::kCUDA); }

void set(StatArray& counts, StatArray& bytes, const Usage& usage) {
  std::ranges::transform(usage.count, counts.begin(), to_stat);
  std::ranges::transform(usage.bytes, bytes.begin(), to_stat);
}

DeviceStats host_cache_stats(const DeviceMemory::Stats& own) {
  DeviceStats stats;
  set(stats.segment, stats.reserved_bytes, own.cache.reserved);
  set(stats.active, stats.active_bytes, own.cache.active);
  set(stats.inactive_split, stats.inactive_split_bytes, own.cache.inactive_split);
  stats.oversize_segments = to_stat(own.cache.oversize.count[Usage::kAll]);
  stats.num_alloc_retries = stats.num_sync_all_streams = own.retries;
  stats.num_device_alloc = own.cache.reserved.count[Usage::kAll].allocated;
  stats.num_device_free = own.cache.reserved.count[Usage::kAll].freed;
  return stats;
}

// The GPU's cache, less the tensors of the other virtual devices on it. Blocks are a little larger
// on the chip, so the figures are raised where they would fall below what is allocated.
DeviceStats cuda_cache_stats(int device, const DeviceMemory::Stats& own) {
  const c10::Device gpu = engine_device(device);
  DeviceStats stats = cuda_allocator().getDeviceStats(gpu.index());
  std::array<int64_t, 3> others{};
  for (DeviceMemory* other : DeviceMemory::in_use()) {
    if (other->device() == device || engine_device(other->device()) != gpu) continue;
    const Usage usage = other->stats().requested;
    for (size_t pool = 0; pool < others.size(); ++pool) others[pool] += usage.bytes[pool].current;
  }
  for (StatArray* bytes : {&stats.reserved_bytes, &stats.active_bytes}) {
    for (size_t pool = 0; pool < others.size(); ++pool) {
      Stat& stat = (*bytes)[pool];
      stat.current = std::max(stat.current - others[pool], own.allocated.bytes[pool].current);
      stat.peak = std::max(stat.peak, own.allocated.bytes[pool].peak);
    }
  }
  return stats;
}

class NpuAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(current_device(), bytes); }

  // No owner is known, who could keep the bytes alive, so this waits.
  void copy_data(void* dst, const void* src, size_t bytes) const override {
    Stream& stream = current_stream(current_device());
    stream.copy(dst, src, bytes);
    stream.synchronize();
  }

  bool initialized() override { return is_initialized(); }

  void emptyCache(c10::MempoolId_t pool) override {
    if (!is_initialized() || is_forked_child()) return;
    if (on_cuda()) {
      if (cuda_allocator().initialized()) cuda_allocator().emptyCache(pool);
      free_custom_blocks();
      return;
    }
    collect_shared_blocks();
    for (DeviceMemory* memory : DeviceMemory::in_use()) {
      drain_device(memory->device());
      memory->release_cached();
    }
    free_custom_blocks();
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data, runtime_stream(stream));
  }

  DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    DeviceMemory& memory = DeviceMemory::of(device);
    const DeviceMemory::Stats own = memory.stats();
    DeviceStats stats = on_cuda() ? cuda_cache_stats(device, own) : host_cache_stats(own);
    set(stats.allocation, stats.allocated_bytes, own.allocated);
    set(stats.allocation, stats.requested_bytes, own.requested);
    stats.oversize_allocations = to_stat(own.oversize.count[Usage::kAll]);
    stats.num_ooms = own.failures;
    stats.max_split_size = static_cast<int64_t>(memory.config().max_split_bytes);  // Or -1.
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    DeviceMemory::of(device).reset(&Counter::reset_accumulated);
    if (on_cuda()) cuda_allocator().resetAccumulatedStats(engine_device(device).index());
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    DeviceMemory::of(device).reset(&Counter::reset_peak);
    if (on_cuda()) cuda_allocator().resetPeakStats(engine_device(device).index());
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const uint64_t total = DeviceMemory::of(device).capacity();
    const uint64_t reserved = getDeviceStats(device).reserved_bytes[Usage::kAll].current;
    return {std::min(total - std::min(reserved, total), engine().memory_info(device).free), total};
  }
};

}  // namespace

Stat to_stat(const Counter& counter) {
  Stat stat;
  stat.current = counter.current;
  stat.peak = counter.peak;
  stat.allocated = counter.allocated;
  stat.freed = counter.freed;
  return stat;
}

c10::DeviceAllocator& npu_allocator() {
  static auto* const allocator = new NpuAllocator;
  return *allocator;
}

c10::DataPtr allocate_on(int device, size_t bytes) {
  at::globalContext().lazyInitDevice(c10::kPrivateUse1);
  Stream& stream = peek_current_stream(device);
  c10::DataPtr data = allocate_custom(bytes, stream);
  const StreamScope scope(stream);
  c10::Allocator* source = c10::GetAllocator(on_cuda() ? c10::kCUDA : c10::kCPU);
  const GraphCapture* graph = on_cuda() ? nullptr : graph_capture_of(stream);
  try {
    if (!data) {
      data = graph != nullptr ? graph->host_pool()->allocate_captured(bytes, stream)
                              : source->allocate(bytes);
    }
    return own_twin(c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data), source,
                                 /*resizable=*/true),
                    device);
  } catch (const c10::OutOfMemoryError& error) {
    rethrow_out_of_memory(error, device);
  }
}

void configure_allocator(const AllocatorConfig& config) {
  DeviceMemory::configure(config);
  std::vector<std::string> without_effect = config.without_effect;
  if (!on_cuda() && config.expandable_segments) without_effect.emplace_back("expandable_segments");
  if (on_cuda() && !config.for_cuda.empty()) {
    c10::CachingAllocator::setAllocatorSettings(config.for_cuda);
  }
  for (const std::string& key : without_effect) {
    warn_once(key, concat("The allocator setting ", key, " has no effect under anynpu."));
  }
}

void rethrow_out_of_memory(const c10::OutOfMemoryError& error, int device) {
  const std::string_view message = error.msg();
  if (message.starts_with("NPU out of memory")) throw error;

  constexpr std::string_view kLead = "Tried to allocate ";
  std::string request = "more than is left";
  if (const size_t lead = message.find(kLead); lead != std::string_view::npos) {
    const std::string_view rest = message.substr(lead + kLead.size());
    request = rest.substr(0, std::min(rest.find(". "), rest.find(" memory")));
  }
  with_torch_memory_errors([&] { DeviceMemory::of(device).fail_out_of_memory(request); });
  throw error;
}

void register_allocator() { c10::SetAllocator(c10::kPrivateUse1, &npu_allocator()); }

}  // namespace anynpu::backend
