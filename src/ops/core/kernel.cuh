#pragma once

#include "ops/core/kernel.h"
#include "runtime/cuda/cuda_support.cuh"

namespace anynpu::ops {

template <class K, void (*launch)(const K&, cudaStream_t)>
void launch_on_cuda(const void* kernel, std::string_view op, Stream& stream) {
  const cuda::DeviceScope scope(stream.device());
  launch(*static_cast<const K*>(kernel), cuda::native(stream));
  cuda::check(cudaGetLastError(), op);
}

}  // namespace anynpu::ops

// Makes `void launch(const K&, cudaStream_t)` the CUDA form of the kernel K.
#define ANYNPU_CUDA_KERNEL(K, launch)               \
  [[maybe_unused]] static const bool k##K##OnCuda = \
      ::anynpu::ops::register_cuda_kernel(K::kName, ::anynpu::ops::launch_on_cuda<K, launch>)
