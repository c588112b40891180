#pragma once

#include "ops/core/grid.cuh"
#include "ops/moe/kernels/slots.h"

namespace anynpu::ops::moe {

// How a grid that writes the live rows is ordered after the work before it. It calls begin() in
// place of await_earlier_kernels(), and end() in at least one thread of its last block.
struct Ordering {
  // The grid before it is a sweep, which has waited already and writes other rows.
  bool beside_sweep = false;

  __device__ void begin() const {
    if (!beside_sweep) await_earlier_kernels();
  }
  __device__ void end() const {
    if (beside_sweep && blockIdx.x == gridDim.x - 1) await_earlier_kernels();
  }
};

// Zeroes at least those of the `rows` that no slot reaches. The result is for the very next launch.
Ordering launch_sweep(const Slots& slots, void* out, int64_t rows, int64_t row_bytes,
                      cudaStream_t stream);

}  // namespace anynpu::ops::moe
