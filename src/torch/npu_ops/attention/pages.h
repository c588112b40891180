#pragma once

#include <vector>

#include "torch/npu_ops/attention/arguments.h"

namespace anynpu::backend::attention {

// Checks that the table has room for sequences of these lengths.
void check_block_table(const Op& op, In table, Size block_size, const Lengths& lengths);

// The blocks of a paged KV cache that a call reads. They are copied out, sequence after sequence,
// since PyTorch's kernels take no block table.
class Pages {
 public:
  Pages(Op& op, const at::Tensor& table, int64_t blocks, int64_t block_size,
        const Lengths& lengths);

  // Where each sequence's tokens are in what gather() returns.
  const std::vector<Range>& ranges() const { return ranges_; }

  // A cache with the axes [blocks, block_size, ...] gives [1, heads, tokens, D].
  at::Tensor gather(const at::Tensor& cache, int64_t heads) const;
  // Values for each position of each sequence, [B, positions], give [tokens].
  at::Tensor gather_positions(const at::Tensor& values) const;

 private:
  int64_t block_size_;
  int64_t columns_;
  std::vector<Range> ranges_;
  at::Tensor cells_;   // Of the flattened table.
  at::Tensor blocks_;  // What those cells hold.
};

}  // namespace anynpu::backend::attention
