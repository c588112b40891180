#include <algorithm>

#include "acl/acl_rt.h"
#include "acl/core/allocations.h"
#include "acl/core/contexts.h"
#include "acl/core/status.h"
#include "runtime/devices.h"

using namespace anynpu;
using namespace anynpu::acl;

namespace {

void check_range(std::string_view argument, const void* address, size_t count) {
  if (count > kMaxBytes) fail(ErrorCode::kValue, "count is beyond any memory: ", count);
  check_bounds(argument, not_null(argument, address), 0, static_cast<int64_t>(count));
}

void copy(Stream& stream, void* dst, size_t dst_bytes, const void* src, size_t count,
          aclrtMemcpyKind kind) {
  if (static_cast<uint32_t>(kind) > ACL_MEMCPY_DEFAULT) {
    fail(ErrorCode::kValue, "kind must be an aclrtMemcpyKind, got ", static_cast<int>(kind));
  }
  if (count == 0) return;
  if (count > dst_bytes) {
    fail(ErrorCode::kValue, "count must be at most destMax, got ", count, " and ", dst_bytes);
  }
  check_range("dst", dst, count);
  check_range("src", src, count);
  stream.copy(dst, src, count);
}

void fill(Stream& stream, void* dst, size_t dst_bytes, int32_t value, size_t count) {
  if (count == 0) return;
  if (count > dst_bytes) {
    fail(ErrorCode::kValue, "count must be at most maxCount, got ", count, " and ", dst_bytes);
  }
  check_range("devPtr", dst, count);
  stream.fill(dst, static_cast<uint8_t>(value), count);
}

// Whether a side of the copy may be ordinary host memory, which its owner is free to reuse at once.
bool may_be_pageable(const void* dst, const void* src, aclrtMemcpyKind kind) {
  const bool to_device = kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
  const bool from_device = kind == ACL_MEMCPY_DEVICE_TO_HOST || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
  return !(to_device || is_allocated(dst)) || !(from_device || is_allocated(src));
}

}  // namespace

aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy /*policy*/) {
  return guard(__func__, [&] { store("devPtr", devPtr, allocate, Place::kDevice, size); });
}

aclError aclrtMallocAlign32(void** devPtr, size_t size, aclrtMemMallocPolicy /*policy*/) {
  return guard(__func__, [&] { store("devPtr", devPtr, allocate, Place::kDevice, size); });
}

aclError aclrtFree(void* devPtr) {
  return guard(__func__, [&] { deallocate(Place::kDevice, not_null("devPtr", devPtr)); });
}

aclError aclrtMallocHost(void** hostPtr, size_t size) {
  return guard(__func__, [&] { store("hostPtr", hostPtr, allocate, Place::kHost, size); });
}

aclError aclrtFreeHost(void* hostPtr) {
  return guard(__func__, [&] { deallocate(Place::kHost, not_null("hostPtr", hostPtr)); });
}

// There is one kind of device memory.
aclError aclrtGetMemInfo(aclrtMemAttr /*attr*/, size_t* freeBytes, size_t* totalBytes) {
  return guard(__func__, [&] {
    const int device = thread_device();
    const MemoryInfo machine = engine().memory_info(device);
    const uint64_t capacity = device_capacity(device);
    *not_null("total", totalBytes) = capacity;
    *not_null("free", freeBytes) = capacity - std::min(capacity, machine.total - machine.free);
  });
}

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count,
                     aclrtMemcpyKind kind) {
  return guard(__func__, [&] {
    const std::shared_ptr<Stream> target = stream_of(nullptr);
    copy(*target, dst, destMax, src, count, kind);
    target->synchronize();
  });
}

aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  return guard(__func__, [&] {
    const std::shared_ptr<Stream> target = stream_of(stream);
    copy(*target, dst, destMax, src, count, kind);
    if (count > 0 && may_be_pageable(dst, src, kind)) target->synchronize();
  });
}

aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count) {
  return guard(__func__, [&] {
    const std::shared_ptr<Stream> target = stream_of(nullptr);
    fill(*target, devPtr, maxCount, value, count);
    target->synchronize();
  });
}

aclError aclrtMemsetAsync(void* devPtr, size_t maxCount, int32_t value, size_t count,
                          aclrtStream stream) {
  return guard(__func__, [&] { fill(*stream_of(stream), devPtr, maxCount, value, count); });
}
