#include "acl/core/allocations.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <optional>

#include "acl/core/contexts.h"
#include "acl/core/status.h"
#include "runtime/devices.h"
#include "runtime/fork.h"
#include "runtime/memory_setting.h"

namespace anynpu::acl {
namespace {

struct Block {
  uintptr_t start;
  size_t bytes;
  Place place;
  int device;
};

// Keyed by the address after the block, so that upper_bound() finds the block around an address.
Guarded<std::map<uintptr_t, Block>>& blocks() {
  static auto* const instance = new Guarded<std::map<uintptr_t, Block>>;
  return *instance;
}

std::array<std::atomic<size_t>, kMaxDevices> g_device_bytes{};

// Null if the chip, or the machine behind it, has no room.
void* take_device_memory(const Block& block) {
  const uint64_t on_chip = settings().chip.memory_bytes;
  const uint64_t capacity = std::min(on_chip, memory_setting().value_or(on_chip));
  std::atomic<size_t>& used = g_device_bytes.at(block.device);
  const bool fits = used.fetch_add(block.bytes) + block.bytes <= capacity;
  void* memory = fits ? engine().allocate(block.device, block.bytes) : nullptr;
  if (memory == nullptr) used -= block.bytes;
  return memory;
}

std::optional<Block> block_around(const void* address) {
  const auto number = reinterpret_cast<uintptr_t>(address);
  const std::scoped_lock lock(blocks().mutex);
  const auto found = blocks().value.upper_bound(number);
  if (found == blocks().value.end() || found->second.start > number) return std::nullopt;
  return found->second;
}

bool forget(const Block& block) {
  const std::scoped_lock lock(blocks().mutex);
  return blocks().value.erase(block.start + block.bytes) > 0;
}

}  // namespace

void* allocate(Place place, size_t bytes) {
  if (bytes == 0) fail(ErrorCode::kValue, "size must be above 0");
  const int device = thread_device();
  Block block{.bytes = bytes, .place = place, .device = device};
  void* memory = nullptr;
  if (bytes <= kMaxBytes && place == Place::kHost) {
    memory = engine().allocate_pinned(bytes);
  } else if (bytes <= kMaxBytes) {
    block.bytes = (bytes + 31) / 32 * 32 + 32;  // As Ascend pads, which programs come to rely on.
    memory = take_device_memory(block);
  }
  if (memory == nullptr) {
    fail(ErrorCode::kMemory, "out of ", place == Place::kHost ? "host" : "device",
         " memory: cannot allocate ", format_bytes(bytes));
  }
  block.start = reinterpret_cast<uintptr_t>(memory);
  const std::scoped_lock lock(blocks().mutex);
  blocks().value.emplace(block.start + block.bytes, block);
  return memory;
}

void deallocate(Place place, void* block) {
  const std::optional<Block> found = block_around(block);
  drain_used_devices();
  if (!found || found->start != reinterpret_cast<uintptr_t>(block) || found->place != place ||
      !forget(*found)) {
    fail(ErrorCode::kParam, block, " did not come from ",
         place == Place::kHost ? "aclrtMallocHost" : "aclrtMalloc", ", or was freed already");
  }
  if (place == Place::kHost) {
    engine().free_pinned(block, found->bytes);
  } else {
    engine().free(found->device, block, found->bytes);
    g_device_bytes.at(found->device) -= found->bytes;
  }
}

bool is_allocated(const void* address) { return block_around(address).has_value(); }

void check_bounds(std::string_view argument, const void* address, int64_t begin, int64_t end) {
  const std::optional<Block> block = block_around(address);
  if (!block) return;
  const auto offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) - block->start);
  if (offset + begin < 0 || offset + end > static_cast<int64_t>(block->bytes)) {
    fail(ErrorCode::kParam, argument, " must lie inside its allocation of ", block->bytes,
         " bytes with padding, got bytes ", offset + begin, " to ", offset + end);
  }
}

}  // namespace anynpu::acl
