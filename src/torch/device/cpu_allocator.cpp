#include <c10/core/CPUAllocator.h>

#include <limits>

#include "runtime/memory/device_memory.h"
#include "torch/device/allocator.h"
#include "torch/device/engine_scope.h"
#include "torch/device/host_pool.h"
#include "torch/device/registration.h"

namespace anynpu::backend {
namespace {

c10::Allocator* g_ordinary = nullptr;

void free_any(void* block) {
  if (!HostPool::free(block) && !DeviceMemory::free(block)) g_ordinary->raw_deleter()(block);
}

// CPU kernels allocate their own results. While one runs for an npu device, this gives it that
// device's memory: counted, limited, and reused without new page faults. At all other times it is
// PyTorch's ordinary allocator.
class CpuAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    Stream* stream = StreamScope::active();
    if (stream == nullptr || bytes == 0) return g_ordinary->allocate(bytes);
    if (void* block = HostPool::allocate_if_current(bytes, *stream)) {
      return {block, block, &free_any, c10::kCPU};
    }
    void* block = with_torch_memory_errors(
        [&] { return DeviceMemory::of(stream->device()).allocate(bytes, *stream); });
    return {block, block, &free_any, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_any; }

  void copy_data(void* dst, const void* src, size_t bytes) const override {
    default_copy_data(dst, src, bytes);
  }
};

}  // namespace

void register_cpu_allocator() {
  g_ordinary = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new CpuAllocator, std::numeric_limits<uint8_t>::max());
}

}  // namespace anynpu::backend
