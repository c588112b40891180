#include "torch/device/host_pool.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "runtime/fork.h"
#include "runtime/memory/device_memory.h"
#include "torch/device/allocator.h"

namespace anynpu::backend {
namespace {

constexpr size_t kSmallestBlock = 512;
// Blocks are not split, so one is reused only for a request that fills this share of it.
constexpr size_t kMaxWaste = 4;

using Owners = std::map<void*, std::shared_ptr<HostPool>>;

// Of the blocks in eager use.
Guarded<Owners>& owners() {
  static auto* const all = new Guarded<Owners>;
  return *all;
}
std::atomic<size_t> g_eager_blocks{0};

thread_local std::shared_ptr<HostPool> t_pool;

}  // namespace

struct HostPool::Lease {
  std::shared_ptr<HostPool> pool;
  std::atomic<void*> block;  // Null once it is given back.

  void release() {
    if (void* leased = block.exchange(nullptr)) pool->give_back(leased);
  }
};

HostPool::~HostPool() {
  for (const auto& [block, size] : sizes_) DeviceMemory::free(block);
}

void* HostPool::take(size_t bytes, Stream& stream) {
  bytes = std::max(bytes, kSmallestBlock);
  {
    const std::scoped_lock lock(mutex_);
    const auto found = free_.lower_bound(bytes);
    if (found != free_.end() && found->first / kMaxWaste <= bytes)
      return free_.extract(found).mapped();
  }
  void* block =
      with_torch_memory_errors([&] { return DeviceMemory::of(device_).allocate(bytes, stream); });
  const std::scoped_lock lock(mutex_);
  sizes_.emplace(block, bytes);
  return block;
}

void HostPool::give_back(void* block) noexcept {
  const std::scoped_lock lock(mutex_);
  free_.emplace(sizes_[block], block);
}

c10::DataPtr HostPool::allocate_captured(size_t bytes, Stream& stream) {
  if (bytes == 0) return {nullptr, c10::kCPU};
  void* block = take(bytes, stream);
  return {block, new Lease{.pool = shared_from_this(), .block = block}, &end_lease, c10::kCPU};
}

void HostPool::release_captured(const c10::DataPtr& twin) noexcept {
  if (auto* lease = twin.cast_context<Lease>(&end_lease)) lease->release();
}

void HostPool::end_lease(void* lease) {
  std::unique_ptr<Lease>(static_cast<Lease*>(lease))->release();
}

std::shared_ptr<HostPool> HostPool::exchange_current(std::shared_ptr<HostPool> pool) {
  return std::exchange(t_pool, std::move(pool));
}

void* HostPool::allocate_if_current(size_t bytes, Stream& stream) {
  if (!t_pool || t_pool->device_ != stream.device()) return nullptr;
  void* block = t_pool->take(bytes, stream);
  const std::scoped_lock lock(owners().mutex);
  owners().value.emplace(block, t_pool);
  ++g_eager_blocks;
  return block;
}

bool HostPool::free(void* block) noexcept {
  if (g_eager_blocks == 0) return false;
  std::unique_lock lock(owners().mutex);
  const Owners::node_type owner = owners().value.extract(block);
  lock.unlock();
  if (!owner) return false;
  --g_eager_blocks;
  owner.mapped()->give_back(block);
  return true;
}

}  // namespace anynpu::backend
