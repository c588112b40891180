#pragma once

#include <ATen/core/Generator.h>

#include <mutex>
#include <optional>

#include "runtime/export.h"

// An npu generator's state is a seed and an offset, as on Ascend. The numbers that follow from them
// differ between the engines, and from Ascend's.
namespace anynpu::backend {

ANYNPU_API const at::Generator& default_generator(int device);
at::Generator new_generator(int device);

// What one call of an engine kernel draws from, in place of `generator` or the device's default.
at::Generator engine_generator(const std::optional<at::Generator>& generator, int device);

// Some CUDA kernels take no generator. In this scope, CUDA's default one is the device's.
class CudaGeneratorLoan {
 public:
  explicit CudaGeneratorLoan(int device);
  CudaGeneratorLoan(const CudaGeneratorLoan&) = delete;
  CudaGeneratorLoan& operator=(const CudaGeneratorLoan&) = delete;
  ~CudaGeneratorLoan();

 private:
  std::unique_lock<std::mutex> lock_;
  at::Generator borrower_;
  at::Generator own_state_;
};

}  // namespace anynpu::backend
