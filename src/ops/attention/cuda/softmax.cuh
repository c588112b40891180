#pragma once

#include <cfloat>
#include <cmath>

#include "ops/core/mma.cuh"

// The softmax of a thread's two rows, one tile of scores at a time.
namespace anynpu::ops::attention {

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Over the four lanes that share a row.
template <class Operation>
__device__ float row_reduce(float value, Operation operation) {
  value = operation(value, __shfl_xor_sync(kAllLanes, value, 1));
  return operation(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// Leaves the warp's row i only the columns j < keys with `low <= j - i <= high`.
template <int kKeys>
__device__ __forceinline__ void hide(Accumulator<kKeys>& scores, int low, int high, int keys) {
  if (low + kWarpRows - 1 <= 0 && high >= kKeys - 1 && keys >= kKeys) return;
  int first[2], last[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane_row() + 8 * half;
    first[half] = row + low - lane_column();
    last[half] = min(row + high, keys - 1) - lane_column();
  }
#pragma unroll
  for (int i = 0; i < scores.kCount; ++i) {
    const int half = scores.half(i), column = scores.column(i);
    if (column < first[half] || column > last[half]) scores.values[i] = -INFINITY;
  }
}

struct RowFactors {
  float of[2];

  // Of the warp's rows. That is rare once their maxima have settled.
  __device__ bool change_any() const { return __any_sync(kAllLanes, of[0] != 1 || of[1] != 1); }

  template <int kColumns>
  __device__ __forceinline__ void apply(Accumulator<kColumns>& out) const {
#pragma unroll
    for (int i = 0; i < out.kCount; ++i) out.values[i] *= of[out.half(i)];
  }
};

struct Softmax {
  float max[2] = {-INFINITY, -INFINITY};  // Of the scores before scaling.
  float sum[2] = {0, 0};                  // Over this thread's columns.

  // Turns scores into weights, and returns what earlier weights must be multiplied by.
  template <int kKeys>
  __device__ __forceinline__ RowFactors add(Accumulator<kKeys>& scores, float scale_log2) {
    float tops[2][2];
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      float& top = tops[scores.half(i)][i % 2];
      top = i < 4 ? scores.values[i] : max_or_nan(top, scores.values[i]);
    }

    RowFactors factors;
    float bases[2], offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float old = max[half];
      max[half] = row_reduce(max_or_nan(old, max_or_nan(tops[half][0], tops[half][1])), max_or_nan);
      bases[half] = max[half] == -INFINITY ? 0 : max[half];
      offsets[half] = bases[half] * scale_log2;
      factors.of[half] = fast_exp2((old - bases[half]) * scale_log2);
    }
    subtract_if_large(scores, bases, offsets);

    float totals[2][2];
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      const int half = scores.half(i);
      scores.values[i] = fast_exp2(fmaf(scores.values[i], scale_log2, -offsets[half]));
      totals[half][i % 2] = i < 4 ? scores.values[i] : totals[half][i % 2] + scores.values[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum[half] = fmaf(sum[half], factors.of[half], totals[half][0] + totals[half][1]);
    }
    return factors;
  }

  // Makes `max` and `sum` the rows' statistics, and returns what normalises the output.
  __device__ __forceinline__ RowFactors finish(float scale) {
    RowFactors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = row_reduce(sum[half], [](float a, float b) { return a + b; });
      factors.of[half] = total == 0 ? 0 : __fdividef(1, total);
      max[half] = total == 0 ? -FLT_MAX : max[half] * scale;
      sum[half] = total == 0 ? FLT_MAX : total;
    }
    return factors;
  }

 private:
  // Scaling and subtracting in one instruction leaves the offset's rounding error in the exponent.
  // Where that would show, the maximum is subtracted first.
  template <int kKeys>
  static __device__ __forceinline__ void subtract_if_large(Accumulator<kKeys>& scores,
                                                           float (&bases)[2], float (&offsets)[2]) {
    constexpr float kLarge = 1024;
    if (!__any_sync(kAllLanes, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kLarge)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool large = fabsf(offsets[half]) > kLarge;
      bases[half] = large ? bases[half] : 0;
      offsets[half] = large ? 0 : offsets[half];
    }
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) scores.values[i] -= bases[scores.half(i)];
  }
};

}  // namespace anynpu::ops::attention
