#pragma once

#include "ops/core/for_each.h"
#include "ops/core/grid.cuh"

namespace anynpu::ops {

template <ForEach K>
__global__ void for_each(const K kernel) {
  await_earlier_kernels();
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < kernel.count) kernel(i);
}

template <ForEach K>
void launch_for_each(const K& kernel, cudaStream_t stream) {
  constexpr int kThreads = 128;
  launch_grid(for_each<K>, {ceil_div(kernel.count, kThreads), kThreads}, stream, kernel);
}

}  // namespace anynpu::ops
