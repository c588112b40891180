#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <string>

#include "runtime/export.h"
#include "runtime/host/host_stream.h"
#include "torch/device/engine_scope.h"

// Inductor's code runs on the engine's tensors. Their storages are leases: each has the bytes of an
// npu storage and keeps it alive. So memory stays counted while that code uses it, and the way back
// to the npu tensor, with its format and its pending collectives, needs no search.
namespace anynpu::backend {

// Where compiled code runs: on the caller, after the work queued on the device's current stream.
class ANYNPU_API CompiledScope {
 public:
  explicit CompiledScope(int device);
  CompiledScope(const CompiledScope&) = delete;
  CompiledScope& operator=(const CompiledScope&) = delete;
  ~CompiledScope();

  // The device for which this thread is running the engine's code, if it is.
  static std::optional<int> active_device();

  // Call after the code has run, or with the message of the engine's allocator if it ran out.
  void finish();
  [[noreturn]] void fail_out_of_memory(const std::string& message) const;

 private:
  Stream& stream_;
  Turn turn_;
  EngineScope engine_;
};

// An engine tensor over the bytes of an npu tensor.
ANYNPU_API at::Tensor lend(const at::Tensor& tensor);

// An uninitialised engine tensor over new memory of the device.
ANYNPU_API at::Tensor lend_new(int device, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                               c10::ScalarType dtype);

ANYNPU_API bool is_lent(const at::Tensor& tensor);

// Turns engine tensors, lent or not, into npu tensors. Those that share a storage still do.
class ANYNPU_API Reclaimer {
 public:
  explicit Reclaimer(int device);

  // A CPU tensor of the cuda engine stays as it is.
  at::Tensor operator()(const at::Tensor& tensor);

 private:
  c10::Storage adopt(const at::Tensor& tensor);

  int device_;
  c10::DeviceType engine_;
  c10::SmallVector<c10::Storage, 4> shared_;
};

}  // namespace anynpu::backend
