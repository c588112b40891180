#pragma once

#include <cuda_runtime.h>

#include <string_view>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/stream.h"

namespace anynpu::cuda {

// `what` names the call or the operator.
inline void check(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next, innocent call would report it again.
  fail(ErrorCode::kAcl, what, " failed on the GPU: ", cudaGetErrorString(status));
}

inline cudaStream_t native(const Stream& stream) {
  return static_cast<cudaStream_t>(stream.native());
}

// Makes the GPU behind a virtual device current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : wanted_(physical_device(device)) {
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    if (previous_ != wanted_) check(cudaSetDevice(wanted_), "cudaSetDevice");
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != wanted_) cudaSetDevice(previous_);
  }

 private:
  int wanted_;
  int previous_ = 0;
};

}  // namespace anynpu::cuda
