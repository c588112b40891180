#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "check.h"
#include "runtime/error.h"
#include "runtime/memory/block_cache.h"
#include "runtime/memory/device_memory.h"
#include "runtime/stream_registry.h"

namespace anynpu {
namespace {

using testing::throws;

constexpr size_t kMiB = 1 << 20;
constexpr uint64_t kPlenty = 4096 * kMiB;

BlockCache::Source heap() {
  return {.allocate = [](size_t bytes) { return std::malloc(bytes); },
          .free = [](void* segment, size_t /*bytes*/) { std::free(segment); }};
}

uint64_t reserved(BlockCache& cache) { return cache.stats().reserved.total_bytes(); }

TEST(block_cache_random_use_never_overlaps_and_merges_back_completely) {
  const AllocatorConfig config;
  BlockCache cache(heap(), config);
  std::map<char*, size_t> live;
  for (uint32_t seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    for (int step = 0; step < 200; ++step) {
      const size_t bytes = 1 + (random() % (size_t{64} << (random() % 19)));
      const auto [block, added] =
          live.emplace(static_cast<char*>(cache.allocate(bytes, kPlenty)), bytes);
      CHECK(added);
      block->first[bytes - 1] = 1;
      if (const auto next = std::next(block); next != live.end()) {
        CHECK(block->first + bytes <= next->first);
      }
      if (block != live.begin()) {
        CHECK(std::prev(block)->first + std::prev(block)->second <= block->first);
      }
      while (live.size() > random() % 40) {
        CHECK(cache.free(live.extract(std::next(live.begin(), random() % live.size())).key()));
      }
    }
  }
  for (const auto& [address, bytes] : live) CHECK(cache.free(address));
  CHECK(cache.stats().inactive_split.total_bytes() == 0);
  cache.release_free_segments();
  CHECK(reserved(cache) == 0);
}

TEST(block_cache_gives_back_free_segments_before_it_fails) {
  const AllocatorConfig config;
  BlockCache cache(heap(), config);
  void* first = cache.allocate(30 * kMiB, 64 * kMiB);
  CHECK(cache.allocate(40 * kMiB, 64 * kMiB) == nullptr);
  CHECK(cache.free(first));
  CHECK(!cache.free(first));
  CHECK(cache.allocate(40 * kMiB, 64 * kMiB) != nullptr);
  CHECK(reserved(cache) == 42 * kMiB);
}

using Sizes = std::pair<uint64_t, uint64_t>;

// The MiB reserved after a freed 60 MiB block and a request for 4 MiB, then one for 70 MiB.
Sizes reserved_under(std::string_view settings) {
  const AllocatorConfig config = AllocatorConfig::parse(settings);
  BlockCache cache(heap(), config);
  cache.free(cache.allocate(59 * kMiB, 200 * kMiB));
  cache.free(cache.allocate(4 * kMiB, 200 * kMiB));
  const uint64_t after_small = reserved(cache);
  cache.allocate(69 * kMiB, 200 * kMiB);
  return {after_small / kMiB, reserved(cache) / kMiB};
}

TEST(block_cache_follows_its_settings) {
  CHECK(reserved_under("") == Sizes(60, 130));
  CHECK(reserved_under("max_split_size_mb:50") == Sizes(80, 150));
  CHECK(reserved_under("max_split_size_mb:50,large_segment_size_mb:30") == Sizes(90, 160));
  CHECK(reserved_under("garbage_collection_threshold:0.25") == Sizes(60, 70));
}

TEST(allocator_config_rounds_blocks_as_the_chip_does) {
  CHECK(AllocatorConfig().block_size(480) == 512);
  CHECK(AllocatorConfig().block_size(481) == 1024);
  const auto config = AllocatorConfig::parse("roundup_power2_divisions:[2:2,>:8], page_size:1g");
  CHECK(config.block_size(2 * kMiB) == 3 * kMiB);
  CHECK(config.block_size(8 * kMiB) == 9 * kMiB);
  CHECK(config.without_effect == std::vector<std::string>{"page_size"});
}

TEST(allocator_config_refuses_bad_text) {
  for (const char* text :
       {"x", ":", "max_split_size_mb", "max_split_size_mb:1e3", "roundup_power2_divisions:3",
        "roundup_power2_divisions:[", "roundup_power2_divisions:[a:2]",
        "garbage_collection_threshold:nan", "per_process_memory_fraction:1.5"}) {
    CHECK(throws([&] { AllocatorConfig::parse(text); }));
  }
}

TEST(device_memory_threads_share_it_and_running_out_changes_nothing) {
  DeviceMemory& memory = DeviceMemory::of(0);
  memory.record_history(16, /*with_frames=*/true);
  const auto churn = [&] {
    for (size_t bytes = 1; bytes < 100000; bytes += 97) {
      void* block = memory.allocate(bytes, default_stream(0));
      const DeviceMemory::Charge charge = memory.charge(block, bytes);
      std::memset(block, 1, bytes);
      memory.refund(charge);
      CHECK(DeviceMemory::free(block));
    }
  };
  {
    const std::jthread other(churn);
    churn();
  }
  CHECK(throws([&] { memory.allocate(memory.capacity() + 1, default_stream(0)); }));
  CHECK(throws([&] { memory.charge(nullptr, memory.capacity()); }));
  const DeviceMemory::Stats stats = memory.stats();
  CHECK(stats.failures == 2);
  CHECK(stats.allocated.total_bytes() + stats.cache.active.total_bytes() == 0);
  CHECK(memory.history().size() == 16);
}

}  // namespace
}  // namespace anynpu
