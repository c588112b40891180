#pragma once

#include "torch/npu_ops/attention/arguments.h"

namespace anynpu::backend::attention {

// Checks that the table has room for sequences of these lengths.
void check_block_table(const Op& op, In table, Size block_size, const Lengths& lengths);

// A paged KV cache, in tensors of any strides.
struct Pages {
  struct Cache {
    // [blocks, Nkv, block_size, D], or in tiles of T channels [blocks, Nkv, D / T, block_size, T].
    at::Tensor blocks;
    // 8 bits stand for (code + offset) * scale. Both have the axes [sequence, head, key, channel],
    // any of which may be broadcast.
    at::Tensor scale, offset;
  };

  at::Tensor table;
  at::Tensor lengths;  // Optional, int32: each sequence's keys, of which the problem has a bound.
  Cache key, key_rope, value;  // The second is optional.
};

// As forward(), but into `out`, and with the keys and values of `pages`. Each of the problem's
// sequences is one item and one row of the table, and of its keys only the number counts.
Statistics attend_to_pages(Op& op, const Problem& problem, const Pages& pages,
                           const at::Tensor& out, bool wants_statistics = false);

}  // namespace anynpu::backend::attention
