#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <string>

#include "runtime/engine.h"
#include "runtime/host/host_event.h"
#include "runtime/host/host_stream.h"
#include "runtime/memory_setting.h"

namespace anynpu {
namespace {

// From this size on, blocks are mapped, so that freeing them gives the memory back to the system.
constexpr size_t kMappedBytes = 2 << 20;

// The number after `label` in a file of /proc or /sys, or the file's first without a label.
std::optional<uint64_t> read_number(const char* path, std::string_view label = {}) {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// What the process can take before the kernel kills it, in a container too.
uint64_t available_memory() {
  constexpr uint64_t kNoLimit = std::numeric_limits<uint64_t>::max();
  const auto installed = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return std::min({read_number("/proc/meminfo", "MemAvailable:").value_or(installed >> 10) << 10,
                   read_number("/sys/fs/cgroup/memory.max").value_or(kNoLimit),
                   read_number("/sys/fs/cgroup/memory/memory.limit_in_bytes").value_or(kNoLimit)});
}

void* take_from_system(size_t bytes) {
  void* block = nullptr;
  if (bytes < kMappedBytes) return posix_memalign(&block, 64, bytes) == 0 ? block : nullptr;
  block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
               -1, 0);
  if (block == MAP_FAILED) return nullptr;
  madvise(block, bytes, MADV_HUGEPAGE);
  return block;
}

// All virtual devices, and pinned memory, draw on the machine's one memory.
class HostEngine final : public Engine {
 public:
  void* allocate(int /*device*/, size_t bytes) override { return allocate_pinned(bytes); }
  void free(int /*device*/, void* block, size_t bytes) override { free_pinned(block, bytes); }

  void* allocate_pinned(size_t bytes) override {
    if (bytes > total_) return nullptr;
    void* block = (used_ += bytes) <= total_ ? take_from_system(bytes) : nullptr;
    if (block == nullptr) used_ -= bytes;
    return block;
  }

  void free_pinned(void* block, size_t bytes) override {
    if (bytes < kMappedBytes) {
      std::free(block);
    } else {
      munmap(block, bytes);
    }
    used_ -= bytes;
  }

  void* allocate_mapped(int /*device*/, size_t bytes) override { return ::operator new(bytes); }

  MemoryInfo memory_info(int /*device*/) override {
    return {.free = total_ - std::min(used_.load(), total_), .total = total_};
  }

  std::unique_ptr<Event> make_event(bool timing) override {
    return std::make_unique<HostEvent>(timing);
  }

  std::unique_ptr<Stream> make_stream(int device, StreamKind kind) override {
    return std::make_unique<HostStream>(device, kind == StreamKind::kDefault);
  }

 private:
  // A device may be given more than the machine has, since only written pages count.
  const uint64_t total_ = std::max(available_memory(), memory_setting().value_or(0));
  std::atomic<uint64_t> used_{0};
};

}  // namespace

std::unique_ptr<Engine> make_host_engine() { return std::make_unique<HostEngine>(); }

}  // namespace anynpu
