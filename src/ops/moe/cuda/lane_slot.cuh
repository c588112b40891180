#pragma once

#include <algorithm>

#include "ops/core/dispatch.h"
#include "ops/core/grid.cuh"
#include "ops/moe/kernels/slots.h"

namespace anynpu::ops::moe {

// A kernel's last step, for a thread that met a stray place. Anywhere else, the report's code would
// hold back the loads around it.
__device__ inline void report_strays(const Slots& slots, int64_t token) {
#pragma unroll 1
  for (int64_t slot = slots.first(token); slot < slots.first(token + 1); ++slot) {
    slots.row(token, slot);
  }
}

// The lanes of a warp read up to 32 slots of a token at once. They then vote on which are live, so
// that loops run over those alone, and fetch a slot from its lane.
struct LaneSlot {
  int32_t row = -1;
  float weight = 1;

  __device__ LaneSlot(const Slots& slots, const FloatArray& weights, int64_t token, int64_t slot,
                      int64_t end, bool& stray) {
    if (slot >= end) return;
    const int32_t place = slots.place(token, slot);  // Not used until both loads are under way.
    if (weights) weight = weights[slot];
    row = slots.row_at(place);
    stray |= slots.is_stray(place);
  }

  __device__ int32_t row_of(int lane) const { return __shfl_sync(kAllLanes, row, lane); }
  __device__ float weight_of(int lane) const { return __shfl_sync(kAllLanes, weight, lane); }
};

inline constexpr int64_t kFewTokens = 512;  // Too few for a block each to fill the GPU.

// Whether a token has about one live slot or less, as under expert parallelism.
inline bool lone(const Slots& slots) {
  return 2 * std::min(slots.rows, slots.tokens * slots.topk) < 3 * slots.tokens;
}

// Whether a token has so few live slots that many tokens in flight beat many rows of each.
inline bool sparse(const Slots& slots) {
  return std::min(slots.rows, slots.tokens * slots.topk) < 3 * slots.tokens;
}

}  // namespace anynpu::ops::moe
