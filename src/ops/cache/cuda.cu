// A thread moves one unit of a token's key and one of its value. The unit is as wide as the
// alignment allows.

#include <algorithm>

#include "ops/cache/paged_copy.h"
#include "ops/core/grid.cuh"

namespace anynpu::ops {
namespace {

constexpr int kThreads = 256;

template <class Unit>
__global__ void __launch_bounds__(kThreads) copy_units(const PagedCopy copy, const int64_t units) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = thread / units;
  const int64_t byte = (thread - token * units) * static_cast<int64_t>(sizeof(Unit));
  await_earlier_kernels();
  if (token >= copy.tokens) return;

  const int64_t slot = copy.slots[token];
  if (!copy.has(slot)) return;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const PagedRows& part = copy.parts[i];
    if (byte >= part.row_bytes) continue;
    auto* row = reinterpret_cast<Unit*>(part.rows + token * part.row_stride + byte);
    auto* cached =
        reinterpret_cast<Unit*>(part.tile(slot, byte / part.tile_bytes) + byte % part.tile_bytes);
    *(copy.gather ? row : cached) = *(copy.gather ? cached : row);
  }
}

// Launches with the first of the units that fits.
template <class Unit, class... Narrower>
void launch_units(const PagedCopy& copy, cudaStream_t stream) {
  if constexpr (sizeof...(Narrower) > 0) {
    for (const PagedRows& part : copy.parts) {
      if (part.row_bytes > 0 && !aligned_to(sizeof(Unit), part.rows, part.row_stride, part.cache,
                                            part.block_stride, part.tile_bytes)) {
        return launch_units<Narrower...>(copy, stream);
      }
    }
  }
  const int64_t units = std::max(copy.parts[0].row_bytes, copy.parts[1].row_bytes) / sizeof(Unit);
  launch_grid(copy_units<Unit>, {ceil_div(copy.tokens * units, kThreads), kThreads}, stream, copy,
              units);
}

void launch(const PagedCopy& copy, cudaStream_t stream) {
  launch_units<uint4, uint32_t, uint16_t, uint8_t>(copy, stream);
}

}  // namespace

ANYNPU_CUDA_KERNEL(PagedCopy, launch);

}  // namespace anynpu::ops
