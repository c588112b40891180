#pragma once

#include "ops/core/grid.cuh"

// Pieces of a row that a warp reads once and stores to several rows, bit for bit.
namespace anynpu::ops::moe {

// The index-th kBytes of a row, as a warp moves them, if all is aligned to 16 bytes.
template <int kVectors>
class AlignedPiece {
 public:
  static constexpr int64_t kBytes = kVectors * kWarpSize * sizeof(uint4);

  __device__ AlignedPiece(const void* matrix, int64_t row, int64_t row_bytes, int64_t index)
      : row_vectors_(row_bytes / sizeof(uint4)), first_(index * kVectors * kWarpSize + lane_id()) {
    const uint4* from = static_cast<const uint4*>(matrix) + row * row_vectors_ + first_;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (first_ + i * kWarpSize < row_vectors_) vectors_[i] = from[i * kWarpSize];
    }
  }

  __device__ void store(void* matrix, int64_t row) const {
    uint4* to = static_cast<uint4*>(matrix) + row * row_vectors_ + first_;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (first_ + i * kWarpSize < row_vectors_) to[i * kWarpSize] = vectors_[i];
    }
  }

 private:
  int64_t row_vectors_;
  int64_t first_;
  uint4 vectors_[kVectors];
};

// For any alignment. Narrow stores are slow, so each aligned vector of the target is cut out of two
// of the source, which the L1 cache holds from one row to the next.
template <int kVectors>
class ShiftedPiece {
 public:
  static constexpr int64_t kBytes = kVectors * kWarpSize * sizeof(uint4);

  __device__ ShiftedPiece(const void* matrix, int64_t row, int64_t row_bytes, int64_t index)
      : row_bytes_(row_bytes),
        offset_(index * kBytes),
        from_(static_cast<const char*>(matrix) + row * row_bytes + offset_) {}

  __device__ void store(void* matrix, int64_t row) const {
    char* to = static_cast<char*>(matrix) + row * row_bytes_ + offset_;
    const auto bytes = static_cast<int>(min(row_bytes_ - offset_, kBytes));
    // The two ends go byte by byte, and are long enough that no load leaves the piece.
    int head = static_cast<int>(-reinterpret_cast<uintptr_t>(to) % 16);
    const auto shift = static_cast<int>(reinterpret_cast<uintptr_t>(from_ + head) % 16);
    if (head < shift) head += 16;
    const int vectors = max((bytes - head + shift) / 16 - 1, 0);
    const int tail = head + vectors * 16;

    const auto* source = reinterpret_cast<const uint4*>(from_ + head - shift);
    uint4 pairs[kVectors][2];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int vector = i * kWarpSize + lane_id();
      if (vector < vectors) pairs[i][0] = source[vector], pairs[i][1] = source[vector + 1];
    }
    const bool in_head = lane_id() < min(head, bytes);
    const bool in_tail = tail + lane_id() < bytes;
    const char head_byte = in_head ? from_[lane_id()] : 0;
    const char tail_byte = in_tail ? from_[tail + lane_id()] : 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int vector = i * kWarpSize + lane_id();
      if (vector < vectors)
        reinterpret_cast<uint4*>(to + head)[vector] = cut(pairs[i][0], pairs[i][1], shift);
    }
    if (in_head) to[lane_id()] = head_byte;
    if (in_tail) to[tail + lane_id()] = tail_byte;
  }

 private:
  // The 16 bytes that start `shift` bytes into `low`.
  __device__ static uint4 cut(uint4 low, uint4 high, int shift) {
    uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
    const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], shift * 8); };
    return {word(0), word(1), word(2), word(3)};
  }

  int64_t row_bytes_;
  int64_t offset_;
  const char* from_;
};

}  // namespace anynpu::ops::moe
