#pragma once

#include "ops/attention/cuda/softmax.cuh"
#include "ops/attention/forward.h"

namespace anynpu::ops::attention {

// Swaps `words[i]` of lane j with `words[j]` of lane i, among the four lanes of a row.
__device__ __forceinline__ void transpose_in_row(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((i & bit) != 0) continue;
      const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? got : words[i];
      words[i + bit] = upper ? words[i + bit] : got;
    }
  }
}

// Writes a warp's rows, scaled. `token_of(half)` is negative for a row that is not wanted. Each
// lane collects eight adjacent columns, to store 16 bytes at a time.
template <class T, int kColumns, class TokenOf>
__device__ __forceinline__ void store_rows(const Accumulator<kColumns>& rows,
                                           const RowFactors& factors,
                                           const AttentionForward::Heads& to, int item, int head,
                                           const TokenOf& token_of) {
  const int first_column = lane_column() * 4;
  T* const start = to.token<T>(item, head, 0) + first_column;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = token_of(half);
    T* const row = start + token * to.token_stride;
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = rows.values + column / 2 + 4 * i + 2 * half;
        words[i] = rounded_pair<T>(pair[0] * factors.of[half], pair[1] * factors.of[half]);
      }
      transpose_in_row(words);
      if (token >= 0 && first_column + column < to.size) {
        *reinterpret_cast<uint4*>(row + column) = {words[0], words[1], words[2], words[3]};
      }
    }
  }
}

}  // namespace anynpu::ops::attention
