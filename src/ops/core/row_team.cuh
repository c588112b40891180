#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "ops/core/grid.cuh"

namespace anynpu::ops {

inline constexpr int kMaxRowThreads = 512;

// The threads that hold one row in their registers, each up to kPacks packs of kSize values: part
// of a warp for a narrow row, several warps for a wide one. A block has one team or more. A row
// that is wider than span() takes several turns.
template <int kPackSize, int kPackCount>
class RowTeam {
 public:
  static constexpr int kSize = kPackSize;
  static constexpr int kPacks = kPackCount;

  explicit RowTeam(int64_t width) {
    const auto wanted = static_cast<unsigned>(
        std::clamp<int64_t>(ceil_div(width, kSize * kPacks), 4, kMaxRowThreads));
    size_ = wanted <= kWarpSize ? std::bit_ceil(wanted) : ceil_div(wanted, kWarpSize) * kWarpSize;
    per_block_ = std::max(256 / size_, 1);
  }

  __host__ __device__ int size() const { return size_; }
  __host__ __device__ int per_block() const { return per_block_; }
  __host__ __device__ int span() const { return size_ * kSize * kPacks; }
  Grid team_per_row(int64_t rows) const { return {ceil_div(rows, per_block_), size_ * per_block_}; }

  // Which of the block's teams this thread is in, and its place there.
  __device__ int index() const { return threadIdx.x / size_; }
  __device__ int member() const { return threadIdx.x % size_; }
  // For a grid made by team_per_row(). It may lie beyond the last row.
  __device__ int64_t row() const { return int64_t{blockIdx.x} * per_block_ + index(); }

  // Calls `step(pack, column)` for this thread's packs of the span that begins at `start`.
  template <class Step>
  __device__ void for_each_pack(int64_t start, int64_t width, const Step& step) const {
    const int64_t first = start + member() * kSize;
    const auto left = static_cast<int>(max(min(width - first, int64_t{span()}), int64_t{0}));
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int offset = pack * size_ * kSize;
      if (offset < left) step(pack, first + offset);
    }
  }

  // Every thread of the block must call this, and gets its team's result. Zero must be neutral.
  template <class T, class Operation>
  __device__ T reduce(T value, Operation operation) const {
    if (size_ <= kWarpSize) {
      for (int distance = size_ / 2; distance > 0; distance /= 2) {
        value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
      }
      return value;
    }
    __shared__ T of_warps[kMaxRowThreads / kWarpSize];
    const int warps = size_ / kWarpSize;
    value = warp_reduce(value, operation);
    if (lane_id() == 0) of_warps[warp_id()] = value;
    __syncthreads();
    value = lane_id() < warps ? of_warps[index() * warps + lane_id()] : T{0};
    __syncthreads();
    return warp_reduce(value, operation);
  }

  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }

 private:
  int size_;
  int per_block_;
};

}  // namespace anynpu::ops
