#include "torch/device/pinned_allocator.h"

#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <unistd.h>

#include <limits>
#include <map>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/memory/block_cache.h"
#include "runtime/trace.h"
#include "torch/device/allocator.h"
#include "torch/device/registration.h"
#include "torch/device/storage.h"

namespace anynpu::backend {
namespace {

// A block has two lives: the user's storage ends the first, and its twin, which queued copies hold,
// the second.
class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& get() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    // The sanitizer protects pages, so it needs them unshared.
    const size_t page = trace::observed() ? getpagesize() : 0;
    const size_t room = page == 0 ? bytes : ((bytes + page - 1) / page * page) + page;
    void* block = with_torch_memory_errors([&] { return allocate_block(room); });
    char* data = static_cast<char*>(block);
    if (page != 0) data += page - (reinterpret_cast<uintptr_t>(block) % page);
    c10::Storage twin(c10::Storage::use_byte_size_t(), bytes,
                      c10::DataPtr(data, block, &free_block, c10::kCPU));
    const std::scoped_lock lock(mutex_);
    twins_.emplace(data, std::move(twin));
    return {data, data, &forget_twin, c10::kCPU};
  }

  c10::Storage twin_around(const void* data) {
    const auto* address = static_cast<const char*>(data);
    const std::scoped_lock lock(mutex_);
    const auto after = twins_.upper_bound(address);
    if (after == twins_.begin()) return {};
    const auto& [begin, twin] = *std::prev(after);
    return std::less<>()(address, begin + twin.nbytes()) ? twin : c10::Storage();
  }

  void copy_data(void* dst, const void* src, size_t bytes) const override {
    default_copy_data(dst, src, bytes);
  }

  bool record_event(void* data, void* /*context*/, c10::Stream /*stream*/) override {
    return static_cast<bool>(twin_around(data));
  }

  void empty_cache() override {
    const std::scoped_lock lock(mutex_);
    cache_.release_free_segments();
  }

  at::HostStats get_stats() override {
    const std::scoped_lock lock(mutex_);
    const BlockCache::Stats& own = cache_.stats();
    at::HostStats stats;
    stats.active_requests = to_stat(own.active.count[Usage::kAll]);
    stats.active_bytes = to_stat(own.active.bytes[Usage::kAll]);
    stats.allocations = to_stat(own.reserved.count[Usage::kAll]);
    stats.allocated_bytes = to_stat(own.reserved.bytes[Usage::kAll]);
    stats.num_host_alloc = stats.allocations.allocated;
    stats.num_host_free = stats.allocations.freed;
    return stats;
  }

  void reset_accumulated_stats() override { reset(&Counter::reset_accumulated); }
  void reset_peak_stats() override { reset(&Counter::reset_peak); }

 private:
  void* allocate_block(size_t bytes) {
    at::globalContext().lazyInitDevice(c10::kPrivateUse1);
    Engine& source = engine();
    {
      const std::scoped_lock lock(mutex_);
      source_ = &source;
      if (void* block = cache_.allocate(bytes, std::numeric_limits<int64_t>::max())) return block;
    }
    fail(ErrorCode::kMemory, "Out of host memory. Tried to pin ", format_bytes(bytes));
  }

  static void free_block(void* block) {
    const std::scoped_lock lock(get().mutex_);
    get().cache_.free(block);
  }

  static void forget_twin(void* block) {
    decltype(twins_)::node_type removed;  // Destroyed after the lock is released.
    const std::scoped_lock lock(get().mutex_);
    removed = get().twins_.extract(static_cast<const char*>(block));
  }

  void reset(void (Counter::*reset_counter)()) {
    const std::scoped_lock lock(mutex_);
    cache_.stats().active.reset(reset_counter);
    cache_.stats().reserved.reset(reset_counter);
  }

  ForkSafeMutex mutex_;
  Engine* source_ = nullptr;
  AllocatorConfig config_;
  BlockCache cache_{
      {.allocate = [this](size_t bytes) { return source_->allocate_pinned(bytes); },
       .free = [this](void* segment, size_t bytes) { source_->free_pinned(segment, bytes); }},
      config_};
  std::map<const char*, c10::Storage> twins_;
};

// The start of each range, by its end.
Guarded<std::map<uintptr_t, uintptr_t>>& registered_ranges() {
  static auto* const all = new Guarded<std::map<uintptr_t, uintptr_t>>;
  return *all;
}

bool is_registered(uintptr_t begin, uintptr_t end) {
  const auto next = registered_ranges().value.upper_bound(begin);
  return next != registered_ranges().value.end() && next->second < end;
}

}  // namespace

at::HostAllocator& pinned_allocator() {
  return *at::getHostAllocator(engine_kind() == EngineKind::kCuda ? c10::kCUDA : c10::kPrivateUse1);
}

bool is_pinned(const void* data) {
  if (engine_kind() == EngineKind::kCuda) {
    return !is_forked_child() && at::detail::getCUDAHooks().isPinnedPtr(data);
  }
  if (PinnedAllocator::get().twin_around(data)) return true;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const std::scoped_lock lock(registered_ranges().mutex);
  return is_registered(address, address + 1);
}

bool register_host_memory(uintptr_t address, size_t bytes) {
  const uintptr_t end = address + bytes;
  if (address == 0 || end <= address || is_pinned(reinterpret_cast<const void*>(address)))
    return false;
  const std::scoped_lock lock(registered_ranges().mutex);
  return !is_registered(address, end) && registered_ranges().value.emplace(end, address).second;
}

bool unregister_host_memory(uintptr_t address) {
  const std::scoped_lock lock(registered_ranges().mutex);
  auto& ranges = registered_ranges().value;
  const auto found = ranges.upper_bound(address);
  if (found == ranges.end() || found->second != address) return false;
  ranges.erase(found);
  return true;
}

c10::Storage pinned_twin(const c10::Storage& storage) {
  c10::Storage twin = PinnedAllocator::get().twin_around(storage.data());
  if (!twin) return {};
  return borrow_bytes(storage.data(), storage.nbytes(), c10::kCPU, std::move(twin));
}

bool has_own_pages(const c10::Storage& storage) {
  const c10::Storage twin = PinnedAllocator::get().twin_around(storage.data());
  return twin && twin.data() != twin.data_ptr().get_context() && twin.nbytes() == storage.nbytes();
}

void register_pinned_allocator() {
  at::setHostAllocator(c10::kPrivateUse1, &PinnedAllocator::get());
  // Wherever there is a GPU, `pin_memory=True` asks CUDA first, whatever the accelerator is.
  at::setHostAllocator(c10::kCUDA, &PinnedAllocator::get(), /*priority=*/1);
}

}  // namespace anynpu::backend
