#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "runtime/export.h"
#include "runtime/trace.h"

// The host's side of the trace: how the program uses the pinned memory that it has copied to or
// from. CPU operators are seen by themselves. Python tells of its other ways to a tensor's bytes,
// and memory that it has exposed as a bare pointer is watched by ExposedMemory.
namespace anynpu::backend {

// Switches the sanitizer, and all of the above with it. Switching on starts afresh.
ANYNPU_API void set_sanitizer_enabled(bool enabled);

// Follows a pinned storage from now until it is freed.
trace::Block follow_pinned(const c10::Storage& storage);

// These do nothing for a tensor that is not in pinned memory. A use that is `partial` may leave out
// any of the tensor's bytes.
ANYNPU_API void trace_host_use(std::string_view name, const at::Tensor& tensor, bool writes,
                               bool partial = false);
ANYNPU_API void note_exposed(const at::Tensor& tensor);
void note_copied(const at::Tensor& tensor);

}  // namespace anynpu::backend
