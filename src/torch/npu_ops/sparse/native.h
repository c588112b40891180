#pragma once

#include "runtime/rule_table.h"
#include "torch/npu_ops/attention/arguments.h"
#include "torch/npu_ops/attention/chunks.h"

// Native sparse attention (Yuan and others, arXiv 2502.11089): windows of keys are compressed to
// one each, attention to those ranks the blocks of keys, and attention to the best blocks follows.
namespace anynpu::backend::sparse::native {

using attention::Lengths;
using attention::part_of;
using attention::Range;

// An argument that counts the tokens of a block or of a window, or such blocks.
inline int64_t check_count(const Op& op, std::string_view argument) {
  const int64_t count = op.arguments()[argument].toInt();
  op.check_between(argument, count, 1, 1 << 16);
  return count;
}

// The tokens that are compressed to one, and the distance from one such window to the next.
struct Window {
  explicit Window(const Op& op)
      : size(check_count(op, "compress_block_size")), stride(check_count(op, "compress_stride")) {
    op.limit(rules::kSparseAttentionForm, size % 16 == 0 && stride % 16 == 0 && stride <= size,
             "compress_block_size and compress_stride must be multiples of 16, and the first no "
             "less than the second, got ",
             size, " and ", stride);
  }

  int64_t size, stride;
};

// The query, key and value of an attention operator. The constructors are plans.
struct Operands {
  // Sequences that are packed along [T, N, D], whose keys end at `key_ends`.
  Operands(Op& op, std::string_view key_ends);
  // One query for each sequence, in this layout, and paged keys of `key_lengths`.
  Operands(Op& op, std::string_view key_lengths, std::string_view layout);

  Size group() const { return heads / key_heads; }

  Arg query, key, value, table;
  Size heads, key_heads, key_size, value_size;
  double scale = 1;
  Lengths rows, keys;
  Shape out;
};

}  // namespace anynpu::backend::sparse::native
