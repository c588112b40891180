#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "runtime/export.h"
#include "runtime/stream.h"

namespace anynpu {

struct MemoryInfo {
  uint64_t free;
  uint64_t total;
};

enum class StreamKind : uint8_t { kDefault, kNormal, kHighPriority };

// What stands behind the virtual devices: this machine's CPUs, or its NVIDIA GPUs.
// Thread-safe. `device` is always a valid virtual device index.
class ANYNPU_API Engine {
 public:
  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  // Uncached memory, aligned to at least 64 bytes. Null if there is none left.
  // The caller makes sure that no pending work uses a block that it frees.
  virtual void* allocate(int device, size_t bytes) = 0;
  virtual void free(int device, void* block, size_t bytes) = 0;
  virtual void* allocate_pinned(size_t bytes) = 0;
  virtual void free_pinned(void* block, size_t bytes) = 0;
  // Host memory that all kernels can write, for good. May be called during a capture.
  virtual void* allocate_mapped(int device, size_t bytes) = 0;

  // Of the hardware behind `device`, which other virtual devices may share.
  virtual MemoryInfo memory_info(int device) = 0;

  virtual std::unique_ptr<Event> make_event(bool timing) = 0;
  // Callers use create_stream() and default_stream(), which keep track of streams.
  virtual std::unique_ptr<Stream> make_stream(int device, StreamKind kind) = 0;
};

// The cuda engine's counterpart is in a library that is loaded at run time.
std::unique_ptr<Engine> make_host_engine();

}  // namespace anynpu
