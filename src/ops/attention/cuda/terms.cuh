#pragma once

#include <cmath>

#include "ops/attention/forward.h"
#include "ops/core/mma.cuh"

// A mask, a bias and dropout, for a warp's tile of 16 by 64 scores. Its rows are queries, or with
// kByKeys they are keys. Places outside the segment get any value, and nothing there is read.
namespace anynpu::ops::attention {

inline constexpr int kTermColumns = 64;
using TermScores = Accumulator<kTermColumns>;
using BiasTile = uint4[kWarpRows * kTermColumns * 2 / kPieceBytes];

// A bit for each of a thread's scores.
struct TermBits {
  uint32_t hidden = 0, kept = 0;
};

// From words in which each lane has 16 keys of two queries.
template <bool kByKeys>
__device__ __forceinline__ uint32_t own_bits(uint32_t bits) {
  uint32_t own = 0;
#pragma unroll
  for (int i = 0; i < (kByKeys ? 8 : 4); ++i) {
    own |= kByKeys
               ? (__shfl_sync(kAllLanes, bits, 4 * i + lane_id() % 4) >> lane_row() & 0x01010101)
                     << i
               : (__shfl_sync(kAllLanes, bits, i, 4) >> lane_column() & 0x03030303) << 2 * i;
  }
  return own;
}

// Gives `value` to the scores whose bit is kSet.
template <bool kByKeys, bool kSet>
__device__ __forceinline__ void replace(TermScores& scores, uint32_t bits, float value) {
#pragma unroll
  for (int i = 0; i < scores.kCount; ++i) {
    const int place = kByKeys ? i % 2 * 16 + scores.half(i) * 8 + i / 4
                              : scores.half(i) * 16 + i / 4 % 2 * 8 + i / 8 * 2 + i % 2;
    if (((bits & 1U << place) != 0) == kSet) scores.values[i] = value;
  }
}

template <bool kByKeys>
__device__ __forceinline__ void drop(TermScores& values, const TermBits& bits) {
  replace<kByKeys, false>(values, bits.kept, 0);
}

// `query` and `key` name a tile's corner, counted from the segment's.
template <class T, bool kByKeys>
class Terms {
 public:
  // `staged` is the warp's own.
  __device__ Terms(const AttentionForward& attention, const AttentionForward::Segment& segment,
                   int item, int head, BiasTile& staged)
      : attention_(attention),
        segment_(segment),
        item_(item - segment.first_item),
        head_(head),
        staged_(staged) {}

  // For the next complete().
  __device__ __forceinline__ void start_bias(int query, int key) const {
    if (attention_.bias == nullptr) return;
    constexpr int kPieces = kRowBytes / kPieceBytes, kValues = kPieceBytes / sizeof(T);
    const int piece = lane_id() % kPieces;
    const int first = key + piece * kValues, count = min(segment_.keys - first, kValues);
    const int64_t step = attention_.bias_strides[3];
    const T* const column =
        static_cast<const T*>(attention_.bias) + place(attention_.bias_strides, 0, first);
    __syncwarp();
    if (count <= 0) return;
#pragma unroll 1
    for (int row = lane_id() / kPieces; row < sizeof(BiasTile) / kRowBytes;
         row += kWarpSize / kPieces) {
      const T* source = column + min(query + row, segment_.rows - 1) * attention_.bias_strides[2];
      T* target = reinterpret_cast<T*>(staged_) + swizzled<kRowBytes>(row, piece) / sizeof(T);
      if (step == 1 && aligned_to(kPieceBytes, source)) {
        start_copy_of(shared_address(target), source, count * sizeof(T));
        continue;
      }
      T values[kValues];
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = source[min(i, count - 1) * step];
      *reinterpret_cast<uint4*>(target) = bit_cast<uint4>(values);
    }
  }

  __device__ __forceinline__ TermBits bits_of(int query, int key) const {
    query += kByKeys ? 2 * lane_id() : lane_row();
    key = min(key + (kByKeys ? 0 : lane_id() % 4 * 16), segment_.keys - 1);
    const int queries[] = {min(query, segment_.rows - 1),
                           min(query + (kByKeys ? 1 : 8), segment_.rows - 1)};
    TermBits bits;
    if (attention_.hidden != nullptr) {
      bits.hidden = own_bits<kByKeys>(hidden(queries[0], key) | hidden(queries[1], key) << 16);
    }
    if (attention_.kept_scale != 0) bits.kept = own_bits<kByKeys>(kept(queries, key));
    return bits;
  }

  // Scales the scores, adds the bias, and hides what the mask hides.
  __device__ __forceinline__ void complete(TermScores& scores, const TermBits& bits) const {
#pragma unroll
    for (float& score : scores.values) score *= attention_.scale;
    if (attention_.bias != nullptr) add_bias(scores);
    if (attention_.hidden != nullptr) replace<kByKeys, true>(scores, bits.hidden, -INFINITY);
  }

  __device__ int64_t place(const std::array<int64_t, 4>& strides, int query, int key) const {
    return item_ * strides[0] + head_ * strides[1] + query * strides[2] + key * strides[3];
  }

 private:
  static constexpr int kRowBytes =
      2 * (kByKeys ? kWarpRows : kTermColumns);  // Of one query's bias.

  __device__ __forceinline__ void add_bias(TermScores& scores) const {
    end_batch_of_copies();
    await_copies<0>();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < kTermColumns; column += 16) {
      uint32_t pairs[4];
      if constexpr (kByKeys) {
        load_transposed(pairs, shared_address(staged_) +
                                   swizzled<kRowBytes>(column + lane_id() / 16 * 8 + lane_id() % 8,
                                                       lane_id() / 8 % 2));
      } else {
        load_matrices(pairs, shared_address(staged_) +
                                 swizzled<kRowBytes>(lane_id() % 16, column / 8 + lane_id() / 16));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto bias =
            static_cast<float>(bit_cast<T>(static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)));
        float& score = scores.values[column / 2 + i];
        score = fmaf(bias, attention_.bias_scale, score);
      }
    }
  }

  __device__ __forceinline__ uint32_t hidden(int query, int key) const {
    const uint8_t* source = attention_.hidden + place(attention_.hidden_strides, query, key);
    const int64_t step = attention_.hidden_strides[3];
    const int count = min(segment_.keys - key, 16);
    uint32_t bits = 0;
    if (step != 1 || count < 16 || !aligned_to(16, source)) {
#pragma unroll 4
      for (int i = 0; i < count; ++i) bits |= uint32_t{source[i * step] != 0} << i;
      return bits;
    }
    const uint4 piece = __ldg(reinterpret_cast<const uint4*>(source));
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Sets the top bit of each byte that is not zero, and gathers the four.
      const uint32_t tops = ((words[i] & 0x7F7F7F7F) + 0x7F7F7F7F | words[i]) & 0x80808080;
      bits |= tops * 0x00204081 >> 28 << 4 * i;
    }
    return bits;
  }

  __device__ __forceinline__ uint32_t kept(const int (&queries)[2], int key) const {
    const int64_t matrix = int64_t{item_} * attention_.query.heads + head_;
    int64_t starts[2];
    for (int i = 0; i < 2; ++i) {
      starts[i] =
          segment_.first_bit + (matrix * segment_.bit_rows + queries[i]) * segment_.bit_keys + key;
    }
    const int64_t a = starts[0] >> 3, b = starts[1] >> 3;
    const auto bytes = attention_.kept.at<4>({a, a + 1, b, b + 1});
    uint32_t bits[] = {bytes[0] | bytes[1] << 8, bytes[2] | bytes[3] << 8};
    if (((starts[0] | starts[1]) & 7) != 0) {
      const auto thirds = attention_.kept.at<2>({a + 2, b + 2});
      for (int i = 0; i < 2; ++i) bits[i] |= thirds[i] << 16;
    }
    return (bits[0] >> (starts[0] & 7) & 0xFFFF) | bits[1] >> (starts[1] & 7) << 16;
  }

  const AttentionForward& attention_;
  const AttentionForward::Segment& segment_;
  int item_, head_;
  BiasTile& staged_;
};

}  // namespace anynpu::ops::attention
