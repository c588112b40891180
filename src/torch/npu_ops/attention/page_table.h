#pragma once

#include <ATen/ops/arange.h>

#include "torch/npu_ops/attention/arguments.h"
#include "torch/npu_ops/core/indices.h"

namespace anynpu::backend::attention {

// A block table that is safe to index with, for operators that read a paged cache through ATen.
class PageTable {
 public:
  // `cache` is [blocks, block_size, ...], and check_block_table() has passed.
  PageTable(Op& op, In table, In cache, const Lengths& lengths)
      : page_(cache.shape[1]), lengths_(lengths.values.begin(), lengths.values.end()) {
    const Tensor tokens = upload(lengths_, at::kLong, *table).unsqueeze(1);
    const Tensor used = at::arange(table->size(1), tokens.options()).mul_(page_).lt(tokens);
    blocks_ = checked_indices(
        op, table->narrow(0, 0, tokens.size(0)).mul(used), {.bound = cache.shape[0]},
        "block_table must name one of the cache's {bound} blocks, got {value}");
  }

  // Places count the positions of all rows of the table.
  Tensor slots(const Tensor& places) const {
    return places.remainder(page_).add_(blocks_.take(places.floor_divide(page_)), page_);
  }

  // A sequence that has keys, in float32: [heads, tokens, D].
  Tensor sequence(In cache, int64_t item, int64_t heads) const {
    const int64_t tokens = lengths_[item];
    return cache->index_select(0, blocks_[item].narrow(0, 0, (tokens + page_ - 1) / page_))
        .flatten(0, 1)
        .narrow(0, 0, tokens)
        .reshape({tokens, heads, -1})
        .transpose(0, 1)
        .to(at::kFloat);
  }

 private:
  int64_t page_;
  std::vector<int64_t> lengths_;
  Tensor blocks_;
};

}  // namespace anynpu::backend::attention
