#pragma once

#include "ops/moe/cuda/sweep.cuh"
#include "ops/moe/kernels/rows.h"

namespace anynpu::ops::moe {

inline bool rows_aligned(const Spread& spread) {
  return aligned_to(16, spread.row_bytes, spread.tokens, spread.out);
}

// Writes the live rows alone. `after_sort` says that launch_sort() came just before.
void launch_live_rows(const Spread& spread, const ValueCopy& probs, Ordering ordering,
                      bool after_sort, cudaStream_t stream);

}  // namespace anynpu::ops::moe
