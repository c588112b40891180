#pragma once

#include <c10/core/Device.h>
#include <c10/core/DispatchKey.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "runtime/stream.h"

namespace anynpu::backend {

// The CPU or the GPU that a virtual device's twins are on.
c10::Device engine_device(int device);

// The engine's counterpart of a PrivateUse1 key: CPU for PrivateUse1, SparseCUDA for
// SparsePrivateUse1, and so on.
c10::DispatchKey engine_key(c10::DispatchKey npu_key);

// Inside this scope, what the engine's allocator gives belongs to `stream` and its device, and the
// engine's kernels are launched on `stream`.
class StreamScope {
 public:
  explicit StreamScope(Stream& stream);
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;
  ~StreamScope();

  // The stream of the innermost scope on this thread, or null.
  static Stream* active() noexcept;

 private:
  Stream* outer_;
};

// Where the engine's kernels run on twins: a StreamScope, below autograd, autocast and whatever
// modes the user has switched on for the npu call.
class EngineScope {
 public:
  explicit EngineScope(Stream& stream);

 private:
  StreamScope stream_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

}  // namespace anynpu::backend
