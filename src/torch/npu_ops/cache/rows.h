#pragma once

#include "torch/npu_ops/core/op.h"

// The operators of this family copy rows to or from indexed places. Each works out a slot for every
// row, or -1, and leaves the rest to ops::PagedCopy.
namespace anynpu::backend::cache {

// Rows, [tokens, ...], and their cache, [blocks, ...].
struct Paged {
  Arg rows;
  Arg cache;
  Size block_size = 1;
  int64_t tile = 0;  // In values; 0 for the plain layout.
};

void copy_rows(Op& op, const Tensor& slots, std::initializer_list<Paged> parts,
               bool gather = false);

// group * size + index, or -1 where either is negative.
inline Tensor slots_in(const Tensor& group, int64_t size, const Tensor& index) {
  return index.add(group, size).masked_fill_(index.minimum(group).lt(0), -1);
}

inline int64_t tile_of(DType dtype) { return ops::size_of(dtype) == 1 ? 32 : 16; }

}  // namespace anynpu::backend::cache
