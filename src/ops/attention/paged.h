#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ops/attention/forward.h"
#include "ops/core/dispatch.h"
#include "runtime/status.h"

namespace anynpu::ops {

// softmax(scale * query @ key^T + bias) @ value, where the keys and values lie in the blocks of a
// cache, and are read there. Nothing after a sequence's last key has any effect, not even a NaN. A
// row that sees no key gets zeros, -FLT_MAX and FLT_MAX. Rows outside the sequences are not
// written.
//
// The CUDA form takes 16-bit queries, and the sizes below. Every size, run, stride and address of
// the query, the output and the caches must be a multiple of 8 elements, and a run a power of two.
struct PagedAttention {
  static constexpr std::string_view kName = "PagedAttention";
  static constexpr int kMaxSequences = 128;   // They travel among a CUDA kernel's parameters.
  static constexpr int kMaxGpuKeySize = 576;  // With the rope part.
  static constexpr int kMaxGpuValueSize = 512;

  // Values that may vary along these axes, but not along both tokens and channels. Strides are in
  // elements, and 0 where they do not.
  struct Parameter {
    FloatArray values;
    int64_t sequence_stride = 0, token_stride = 0, head_stride = 0, channel_stride = 0;
  };

  // [blocks, heads, block_size, size]. Strides are in elements.
  struct Cache {
    const void* data = nullptr;
    DType dtype = DType::kBFloat16;  // The query's, int8 or float8_e4m3.
    int32_t size = 0;
    // Channel c is at c / run * run_stride + c % run. With a run of 0, it is at c.
    int32_t run = 0;
    int64_t block_stride = 0, head_stride = 0, token_stride = 0, run_stride = 0;
    // 8 bits stand for (code + offset) * scale. The offset is optional.
    Parameter scale, offset;
  };

  // Optional, with the axes [sequence, head, row, key], counted from the sequence's start.
  struct Scores {
    const void* data = nullptr;
    std::array<int64_t, 4> strides{};  // In elements.
  };

  // Some rows of one item of the query. Row i sees key j if `low <= j - i <= high`, where the band
  // is moved on by `keys - rows` if it ends at the last key.
  struct Sequence {
    int32_t item, first_row, rows;
    int32_t keys;  // The table has room for them.
  };

  DType dtype = DType::kBFloat16;
  AttentionForward::Heads query{}, out{};  // The query's size is that of key and key_rope together.
  int32_t kv_heads = 0;
  Cache key, key_rope, value;  // The second may be absent.
  float scale = 1;

  // Key j of sequence s is token j % block_size of block table[s * table_stride + j / block_size].
  // A block that does not exist is reported, and reads as zeros.
  const int32_t* table = nullptr;
  int64_t table_stride = 0;
  int32_t blocks = 0, block_size = 0;
  Reporter report_block;

  // Optional: each sequence's real number of keys. One outside [0, Sequence::keys] is reported, and
  // counts as 0.
  const int32_t* lengths = nullptr;
  Reporter report_length;

  int32_t low = 0, high = 0;  // Within AttentionForward::kMaxExtent of 0.
  bool band_ends_at_last_key = false;
  Scores bias;    // In the query's dtype.
  Scores hidden;  // Bytes: nonzero hides a key.

  // Both or neither: each row's maximum score and its sum of exp(score - maximum), as contiguous
  // [items, heads, rows].
  float* max = nullptr;
  float* sum = nullptr;

  // On a GPU, a long sequence is split into parts of about so many keys, which meet in `parts`.
  int32_t part_keys = 0;
  float* parts = nullptr;

  // The number of the first, on the axes of the table, the lengths, Parameter and Scores.
  int32_t first_sequence = 0;
  int32_t sequence_count = 0;
  std::array<Sequence, kMaxSequences> sequences{};
};

ANYNPU_API void run_on_host(const PagedAttention& attention);

// For a GPU: sets `part_keys` from all else, and returns how many floats `parts` needs.
ANYNPU_API int64_t plan_parts(PagedAttention& attention);

}  // namespace anynpu::ops
