#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ops/attention/dropout_bits.h"
#include "ops/core/dtype.h"
#include "runtime/export.h"
#include "runtime/status.h"

namespace anynpu::ops {

// softmax(scale * query @ key^T) @ value, with each row's maximum score and its sum of
// exp(score - maximum), in one pass. A row whose scores are all -inf gets zeros, -FLT_MAX and
// FLT_MAX. Rows outside the segments are not written.
//
// The CUDA form is for Hopper. It takes 16-bit heads, whose sizes, strides
// and addresses are positive multiples of 16 bytes.
struct AttentionForward {
  static constexpr std::string_view kName = "AttentionForward";
  static constexpr int kMaxSegments = 56;  // They travel among a CUDA kernel's parameters.
  static constexpr int64_t kMaxExtent = 1 << 29;
  static constexpr int kCopies = 8;
  static constexpr int kMaxGpuSize = 256;
  static constexpr int kMaxGpuSizeWithTerms = 128;  // Those are a mask, a bias and dropout.

  // [items, heads, tokens, size], whose last axis is contiguous. Strides are in elements.
  struct Heads {
    void* data;
    int64_t item_stride, head_stride, token_stride;
    int32_t heads, tokens, size;

    template <class T>
    constexpr T* token(int64_t item, int64_t head, int64_t index) const {
      return static_cast<T*>(data) + item * item_stride + head * head_stride + index * token_stride;
    }
  };

  // In each of some items, some rows and their keys. Counting both from the segment's start, row i
  // sees key j if `low <= j - i <= high`. Every row sees a key; -rows <= low and high <= keys.
  struct Segment {
    int32_t first_item, items;
    int32_t first_row, rows;
    int32_t first_key, keys;
    int32_t low, high;
    // For dropout: the bit of its corner, and the sizes of the matrices that the bits lie in.
    int64_t first_bit;
    int32_t bit_rows, bit_keys;
  };

  DType dtype;
  int32_t items;
  Heads query, key, value, out;
  float scale;  // Positive.

  // Contiguous [items, heads, rows], or with a last axis of kCopies equal values.
  float* max;
  float* sum;
  bool with_copies;

  // Optional, and for one segment: nonzero hides a key. It starts at the segment's corner.
  const uint8_t* hidden;
  std::array<int64_t, 4> hidden_strides;  // Of items, heads, rows and keys.

  // GPU only: likewise in the query's dtype, to be added to the scaled scores.
  const void* bias;
  std::array<int64_t, 4> bias_strides;
  float bias_scale;

  // GPU only: unless this is 0, weights are multiplied by it where their bit is set, and else
  // dropped.
  float kept_scale;
  dropout::Bits kept;

  // GPU only, optional. Keys and values then have blocks for items, and token t is number
  // t % key.tokens of block table[t / key.tokens]. A block has a multiple of 128 tokens.
  const int32_t* table;
  int32_t blocks;
  Reporter report_block;

  int32_t* counter;  // GPU only: one word of scratch memory.

  int32_t segment_count;
  std::array<Segment, kMaxSegments> segments;  // Best with the longest first.

  constexpr bool has_terms() const {
    return hidden != nullptr || bias != nullptr || kept_scale != 0;
  }
};

ANYNPU_API void run_on_host(const AttentionForward& forward);

}  // namespace anynpu::ops
