#include "torch/device/custom_allocator.h"

#include <array>
#include <bit>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/fork.h"
#include "runtime/host/host_stream.h"
#include "runtime/memory/device_memory.h"
#include "runtime/stream_registry.h"
#include "torch/device/allocator.h"
#include "torch/device/engine_scope.h"

namespace anynpu::backend {
namespace {

struct CustomBlock {
  void (*free)(void*, size_t, int, Stream*);
  void* address;
  size_t bytes;
  int device;
  Stream* stream;
};

CustomAllocator g_custom;  // Fixed before the first allocation.
thread_local std::array<CustomAllocator, kMaxDevices> t_custom;

Guarded<std::vector<CustomBlock>>& retired_blocks() {
  static auto* const all = new Guarded<std::vector<CustomBlock>>;
  return *all;
}

void retire_block(void* context) {
  const std::unique_ptr<CustomBlock> block(static_cast<CustomBlock*>(context));
  const std::scoped_lock lock(retired_blocks().mutex);
  retired_blocks().value.push_back(*block);
}

}  // namespace

void set_custom_allocator(CustomAllocator allocator) {
  if (is_initialized()) fail(ErrorCode::kParam, "Can't swap an already initialized allocator");
  g_custom = allocator;
}

CustomAllocator exchange_thread_allocator(int device, CustomAllocator allocator) {
  return std::exchange(t_custom.at(device), allocator);
}

c10::DataPtr allocate_custom(size_t bytes, Stream& stream) {
  const int device = stream.device();
  const CustomAllocator custom = t_custom[device].allocate != 0 ? t_custom[device] : g_custom;
  if (custom.allocate == 0 || bytes == 0 || any_stream_captures()) return {};
  free_custom_blocks();
  void* address =
      std::bit_cast<void* (*)(size_t, int, Stream*)>(custom.allocate)(bytes, device, &stream);
  if (address == nullptr) {
    with_torch_memory_errors(
        [&] { DeviceMemory::of(device).fail_out_of_memory(format_bytes(bytes)); });
  }
  auto* block = new CustomBlock{std::bit_cast<decltype(CustomBlock::free)>(custom.free), address,
                                bytes, device, &stream};
  return {address, block, &retire_block, engine_device(device)};
}

void free_custom_blocks() {
  if (on_worker_thread() || any_stream_captures()) return;
  std::vector<CustomBlock> blocks;
  {
    const std::scoped_lock lock(retired_blocks().mutex);
    blocks.swap(retired_blocks().value);
  }
  for (const CustomBlock& block : blocks) {
    // On the host, queued work would still hold the twin.
    if (engine_kind() == EngineKind::kCuda) drain_device(block.device);
    block.free(block.address, block.bytes, block.device, block.stream);
  }
}

}  // namespace anynpu::backend
