#pragma once

#include <c10/core/Allocator.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/export.h"
#include "runtime/stream.h"

namespace anynpu::backend {

// A private pool of the host engine: its blocks go back to the device only when the pool and all
// that it gave out are gone. Thread-safe.
class ANYNPU_API HostPool : public std::enable_shared_from_this<HostPool> {
 public:
  explicit HostPool(int device) : device_(device) {}
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;
  ~HostPool();

  // For a tensor that is made during capture. Recorded work owns its twin for good, but replays in
  // the order of capture, so the block can be used again as soon as the tensor is freed.
  c10::DataPtr allocate_captured(size_t bytes, Stream& stream);
  // Says that it was. Does nothing for other memory.
  static void release_captured(const c10::DataPtr& twin) noexcept;

  // Makes this thread's eager allocations on the pool's device come from it. Null stops that.
  static std::shared_ptr<HostPool> exchange_current(std::shared_ptr<HostPool> pool);
  // Null unless such a pool is current for the stream's device.
  static void* allocate_if_current(size_t bytes, Stream& stream);
  // False if that did not give out this address.
  static bool free(void* block) noexcept;

 private:
  struct Lease;

  void* take(size_t bytes, Stream& stream);
  void give_back(void* block) noexcept;
  static void end_lease(void* lease);

  const int device_;
  std::mutex mutex_;
  std::map<void*, size_t> sizes_;
  std::multimap<size_t, void*> free_;
};

}  // namespace anynpu::backend
