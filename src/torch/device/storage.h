#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/memory/device_memory.h"
#include "runtime/memory/shared_blocks.h"
#include "runtime/stream.h"

// Each npu storage owns a twin: an ordinary CPU or CUDA storage over the same bytes. Kernels and
// queued work see only twins, which Python never does. So freeing a tensor is counted at once,
// while its bytes stay until the work that uses them is done.
namespace anynpu::backend {

// The numbers are those of aclFormat.
inline constexpr int8_t kFormatNchw = 0, kFormatNd = 2, kFormatNcdhw = 30;

constexpr int8_t default_format(int64_t rank) {
  if (rank == 4) return kFormatNchw;
  return rank == 5 ? kFormatNcdhw : kFormatNd;
}

// The context of an npu DataPtr.
struct Allocation {
  c10::Storage twin;
  DeviceMemory* memory;
  DeviceMemory::Charge charge;
  bool captured = false;  // Made during a capture, from the graph's pool.
  int8_t format = kFormatNd;
  std::vector<int64_t> base_sizes;  // The shape that the format was chosen for, if it was.
  c10::SmallVector<Stream*, 1> recorded_streams;
  bool aliased = false;  // Other storages or processes may point to these bytes: see sharing.h.
  c10::Storage whole;    // The npu storage that this one is a window on, if it is one.
  std::shared_ptr<SharedBlock> sent;
};

// Null for memory that is not ours, such as from_blob's.
Allocation* allocation_of(const c10::DataPtr& data);

// Charges the twin's bytes to the device. Throws c10::OutOfMemoryError.
c10::DataPtr own_twin(c10::Storage twin, int device);
c10::Storage storage_over(c10::Storage twin, int device);

// For memory that is not ours, makes a twin that keeps `storage` alive.
c10::Storage twin_of(const c10::Storage& storage);

// A storage on `device` over bytes that `owner` keeps alive.
c10::Storage borrow_bytes(const void* data, size_t bytes, c10::Device device, c10::Storage owner);

// Follows a twin whose bytes a kernel has moved.
void refresh_from_twin(const c10::Storage& storage);

// Keeps the contents, as far as they fit, and the format.
void resize_storage(const c10::Storage& storage, size_t bytes);

// Keeps the bytes from reuse, once they are freed, until the stream's work at that time is done.
void record_stream(const c10::DataPtr& data, Stream& stream);
// Takes that back. CUDA's allocator cannot, and still waits.
ANYNPU_API void erase_stream(const c10::DataPtr& data, Stream& stream);

// The same for the work launched so far. Needed on the host only: CUDA's allocator reuses a block
// in stream order.
void retain_for_stream(c10::Storage twin, Stream& stream);

// From now on, does that for all storages that are freed. Extensions launch work on this stream
// with bare pointers, and count on reuse in stream order.
ANYNPU_API void retain_freed_bytes_for(Stream& stream);

// What PyTorch's profiler has no place for, about each allocation or release that it is told of.
struct MemoryNote {
  const void* address;
  int64_t allocated;
  int64_t active;
  const Stream* stream;  // The current one.
};
// Starts or stops taking notes, and returns those so far.
ANYNPU_API std::vector<MemoryNote> take_memory_notes(bool from_now_on);

}  // namespace anynpu::backend
