#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/Storage.h>

#include "runtime/export.h"

namespace anynpu::backend {

// CUDA's on the cuda engine. The host engine has nothing to pin, but keeps track of these blocks so
// that copies can be queued on them.
ANYNPU_API at::HostAllocator& pinned_allocator();

// Whether `data` points anywhere into a pinned block.
bool is_pinned(const void* data);

// Memory of the program's own that counts as pinned. It has no twin, so on the host engine copies
// treat it as pageable. False for an empty or overlapping range, or an address that starts none.
ANYNPU_API bool register_host_memory(uintptr_t address, size_t bytes);
ANYNPU_API bool unregister_host_memory(uintptr_t address);

// On the host engine: what queued work holds in place of a CPU storage. Null unless it is pinned.
c10::Storage pinned_twin(const c10::Storage& storage);

// Whether a pinned storage shares no page with other data.
bool has_own_pages(const c10::Storage& storage);

}  // namespace anynpu::backend
