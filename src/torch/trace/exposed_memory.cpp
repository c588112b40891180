#include "torch/trace/exposed_memory.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "runtime/error.h"
#include "runtime/host/host_stream.h"
#include "runtime/sanitizer/sanitizer.h"
#include "torch/device/pinned_allocator.h"

namespace anynpu::backend {
namespace {

constexpr size_t kMaxWatchedBlocks = 64;
constexpr size_t kMaxWatchedUses = 16;  // Of each block.

int64_t page_below(int64_t address) { return address & -int64_t{getpagesize()}; }
int64_t page_above(int64_t address) { return page_below(address + getpagesize() - 1); }

bool is_gapless(const ByteRanges& bytes) {
  return bytes.covers({std::bit_cast<const void*>(bytes.begin()),
                       static_cast<size_t>(bytes.end() - bytes.begin())});
}

// A worker that meets a guard lifts it. But its stream may be waiting for the caller's next step.
void let_workers_finish(const trace::Block& block) {
  static std::atomic<int64_t> patience_ms{1000};
  for (const auto& [use, stream] : sanitizer::Sanitizer::get().pending_uses(block, 1)) {
    const HostStream* host = stream->as_host();
    if (host == nullptr || patience_ms == 0) continue;
    try {
      host->queue()->wait(host->queue()->last_ticket(), std::chrono::milliseconds(patience_ms));
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kTimeout) throw;
      patience_ms = patience_ms / 2;
    }
  }
}

}  // namespace

void ExposedMemory::watch(const trace::Block& block, const c10::Storage& storage) {
  let_workers_finish(block);
  std::list<Watched> entry;  // Releasing a storage may take the GIL, so never under the lock.
  entry.push_back({.block = block, .storage = storage, .twin = pinned_twin(storage)});
  {
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find(watched_, block.address,
                                         [](const Watched& one) { return one.block.address; });
    known != watched_.end() ? watched_.splice(watched_.begin(), watched_, known)
                            : watched_.splice(watched_.begin(), entry);
  }
  update(block.address);
}

void ExposedMemory::update(const void* only_block) {
  std::list<Watched> released;
  std::vector<sanitizer::Use> overwritten;
  {
    const std::scoped_lock lock(mutex_);
    size_t kept = 0;
    for (auto next = watched_.begin(); next != watched_.end();) {
      const auto one = next++;
      const bool stays = kept < kMaxWatchedBlocks && !one->storage.unique() &&
                         one->storage.data() == one->block.address;
      const bool is_due = only_block == nullptr || only_block == one->block.address;
      const auto changed = [](const Edge& edge) {
        return std::memcmp(edge.begin, edge.bytes.data(), edge.bytes.size()) != 0;
      };
      if (one->storage.data() == one->block.address && (is_due || !stays)) {
        const auto edge = std::ranges::find_if(one->edges, changed);
        if (edge != one->edges.end()) overwritten.push_back(edge->upload);
      }
      if (stays && (!is_due || guard(*one))) {
        ++kept;
      } else {
        sanitizer::guard_pages(one->block.address, {}, handler_);
        released.splice(released.end(), watched_, one);
      }
    }
  }
  for (const sanitizer::Use& upload : overwritten) {
    sanitizer::Sanitizer::get().report_overwritten(upload);
  }
}

bool ExposedMemory::guard(Watched& watched) const {
  const auto pending = sanitizer::Sanitizer::get().pending_uses(watched.block, kMaxWatchedUses);
  const int64_t block_end =
      std::bit_cast<int64_t>(watched.block.address) + static_cast<int64_t>(watched.block.bytes);
  const bool owns_last_page = has_own_pages(watched.storage);
  const auto is_download = [](const auto& one) { return one.first.writes; };
  const bool is_at_rest =
      pending.size() < kMaxWatchedUses && std::ranges::none_of(pending, is_download);

  std::vector<sanitizer::GuardedRange> ranges;
  watched.edges.clear();
  for (const auto& [use, stream] : pending) {
    if (!is_gapless(use.bytes)) continue;
    const int64_t begin = use.bytes.begin(), end = use.bytes.end();
    const int64_t first = page_above(begin);
    const int64_t last = end == block_end && owns_last_page ? page_above(end) : page_below(end);
    if (first < last) ranges.push_back({first, last, /*readable=*/!use.writes});
    for (const auto& [from, to] :
         {std::pair(begin, std::min(first, end)), std::pair(std::max(first, last), end)}) {
      if (is_at_rest && from < to) {
        watched.edges.push_back({use, std::bit_cast<const char*>(from), std::string(to - from, 0)});
      }
    }
  }
  sanitizer::guard_pages(watched.block.address, std::move(ranges), handler_);
  for (Edge& edge : watched.edges) std::memcpy(edge.bytes.data(), edge.begin, edge.bytes.size());
  return !pending.empty();
}

void ExposedMemory::expect_write(const void* block) {
  const std::scoped_lock lock(mutex_);
  for (Watched& one : watched_) {
    if (block == nullptr || block == one.block.address) one.edges.clear();
  }
}

void ExposedMemory::clear() {
  std::list<Watched> released;
  const std::scoped_lock lock(mutex_);
  for (const Watched& one : watched_) sanitizer::guard_pages(one.block.address, {}, handler_);
  released.swap(watched_);
}

}  // namespace anynpu::backend
