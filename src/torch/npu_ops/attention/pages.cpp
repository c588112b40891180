#include "torch/npu_ops/attention/pages.h"

#include <ATen/ops/constant_pad_nd.h>

#include "torch/npu_ops/core/indices.h"

namespace anynpu::backend::attention {

void check_block_table(const Op& op, In table, Size block_size, const Lengths& lengths) {
  op.check_tensor(table, {kInt32});
  op.check_rank(table, 2);
  op.check(table.shape[0] >= lengths.count, "block_table must have a row for each of the ",
           lengths.count, " sequences, got shape ", table.shape);
  op.check_between("the block size", block_size, 1, INT32_MAX);
  const Size room = table.shape[1] * block_size;
  for (const Size length : lengths.values) {
    op.check(length >= 0 && length <= room, "a sequence must have between 0 and the ", room,
             " tokens that block_table has room for, got ", length);
  }
}

Pages::Pages(Op& op, const at::Tensor& table, int64_t blocks, int64_t block_size,
             const Lengths& lengths)
    : block_size_(block_size), columns_(table.size(1)) {
  std::vector<int64_t> cells;
  for (int64_t item = 0; item < lengths.count; ++item) {
    ranges_.push_back({std::ssize(cells) * block_size, lengths[item]});
    for (int64_t i = 0; i * block_size < lengths[item]; ++i) cells.push_back(item * columns_ + i);
  }
  cells_ = upload(cells, at::kLong, table);
  blocks_ = checked_indices(op, table.flatten().index_select(0, cells_), {.bound = blocks},
                            "block_table must name one of the cache's {bound} blocks, got {value}");
}

at::Tensor Pages::gather(const at::Tensor& cache, int64_t heads) const {
  // As bytes, since PyTorch does not index 8-bit floats everywhere.
  const at::Tensor blocks =
      cache.element_size() == 1
          ? cache.view(at::kByte).index_select(0, blocks_).view(cache.scalar_type())
          : cache.index_select(0, blocks_);
  const int64_t head_size = c10::multiply_integers(cache.sizes().slice(2)) / heads;
  return blocks.reshape({1, blocks.size(0) * block_size_, heads, head_size}).transpose(1, 2);
}

at::Tensor Pages::gather_positions(const at::Tensor& values) const {
  return at::constant_pad_nd(values, {0, columns_ * block_size_ - values.size(1)})
      .reshape({values.size(0) * columns_, block_size_})
      .index_select(0, cells_)
      .flatten();
}

}  // namespace anynpu::backend::attention
