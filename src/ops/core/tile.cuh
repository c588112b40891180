#pragma once

#include <cstdint>
#include <type_traits>

#include "ops/core/grid.cuh"
#include "ops/core/pack.cuh"

namespace anynpu::ops {

// One lane's share of the kWidth consecutive floats of type T that a warp handles at a time.
//
// If the rows are kAligned to 16 bytes, a lane moves kPacks vectors of that size. Otherwise it
// moves as many values one by one. Either way the warp's accesses coalesce, and tiles of one type
// agree on which column a lane's i-th value is. `left` counts the columns up to the end of the row.
template <class T, bool kAligned, int kPacks>
class Tile {
  static constexpr int kPackSize = 16 / sizeof(T);

 public:
  using Value = T;
  static constexpr int kSize = kPacks * kPackSize;
  static constexpr int kWidth = kSize * kWarpSize;

  __device__ static int columns_left(int64_t width, int64_t column) {
    return static_cast<int>(max(min(width - column, int64_t{kWidth}), int64_t{0}));
  }

  // Keeps the bits as they are, so that nothing waits for the loads yet. Zero beyond the row.
  __device__ void load(const T* from, int left) {
    from += lane_id() * kStep;
    left -= lane_id() * kStep;
#pragma unroll
    for (int i = 0; i < kSize / kStep; ++i) {
      const int column = i * kStep * kWarpSize;
      units_[i] =
          column < left ? Register(*reinterpret_cast<const Unit*>(from + column)) : Register{};
    }
  }

  __device__ float operator[](int i) const {
    if constexpr (kAligned) {
      const uint4& pack = units_[i / kPackSize];
      const uint32_t words[] = {pack.x, pack.y, pack.z, pack.w};
      return widen<T>(words[i % kPackSize / kPerWord], i % kPerWord);
    } else {
      return widen<T>(units_[i], 0);
    }
  }

  // Rounds and stores `value(i)` for each i below kSize.
  template <class Values>
  __device__ static void store(T* to, int left, const Values& value) {
    to += lane_id() * kStep;
    left -= lane_id() * kStep;
#pragma unroll
    for (int i = 0; i < kSize; i += kStep) {
      if (i * kWarpSize >= left) continue;
      if constexpr (kAligned) {
        const auto word = [&](int w) {
          return narrow<T>(value(i + w * kPerWord), value(i + (w + 1) * kPerWord - 1));
        };
        store_vector(to + i * kWarpSize, {word(0), word(1), word(2), word(3)});
      } else {
        to[i * kWarpSize] = T(value(i));
      }
    }
  }

 private:
  static constexpr int kStep = kAligned ? kPackSize : 1;
  static constexpr int kPerWord = 4 / sizeof(T);
  using Register = std::conditional_t<kAligned, uint4, uint32_t>;
  using Unit = std::conditional_t<kAligned || kPerWord == 1, Register, uint16_t>;

  Register units_[kSize / kStep];
};

}  // namespace anynpu::ops
