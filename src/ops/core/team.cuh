#pragma once

#include <cstdint>

#include "ops/core/grid.cuh"

namespace anynpu::ops {

// The GPU's counterpart of SoloTeam in team.h.
struct WarpTeam {
  template <class Step>
  __device__ void for_each(int64_t count, const Step& step) const {
    __syncwarp();
#pragma unroll 4
    for (int64_t i = lane_id(); i < count; i += kWarpSize) step(i);
    __syncwarp();
  }

  template <class Step>
  __device__ void once(const Step& step) const {
    for_each(1, [&](int64_t) { step(); });
  }

  template <class T, class Values>
  __device__ T max(int64_t count, T least, const Values& value) const {
    for_each(count, [&](int64_t i) {
      const T next = value(i);
      least = least < next ? next : least;
    });
    return warp_max(least);
  }

  template <class Values>
  __device__ float sum(int64_t count, const Values& value) const {
    float total = 0;
    for_each(count, [&](int64_t i) { total += value(i); });
    return warp_sum(total);
  }
};

}  // namespace anynpu::ops
