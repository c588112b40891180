#include "torch/npu_ops/attention/pages.h"

#include <ATen/ops/constant_pad_nd.h>

#include "runtime/devices.h"

namespace anynpu::backend::attention {

Pages::Pages(const Composition& call, const at::Tensor& block_table, int64_t block_size,
             std::span<const int64_t> lengths)
    : block_size_(block_size) {
  call.expect("block_table", block_table, {at::kInt});
  call.check(block_table.dim() == 2 && block_table.size(0) >= std::ssize(lengths),
             "block_table must have a row for each of the ", lengths.size(),
             " sequences, got shape ", block_table.sizes());
  call.check(block_size > 0, "the block size must be positive, got ", block_size);
  columns_ = block_table.size(1);

  std::vector<int64_t> cells;
  for (int64_t item = 0; item < std::ssize(lengths); ++item) {
    const int64_t length = lengths[item];
    call.check(length >= 0 && length <= columns_ * block_size,
               "a sequence must have between 0 and the ", columns_ * block_size,
               " tokens that block_table has room for, got ", length);
    ranges_.push_back({std::ssize(cells) * block_size, length});
    for (int64_t i = 0; i * block_size < length; ++i) cells.push_back(item * columns_ + i);
  }
  cells_ = upload(cells, at::kLong, block_table);
  blocks_ = block_table.flatten().index_select(0, cells_);
}

at::Tensor Pages::gather(const at::Tensor& cache, int64_t heads) const {
  // The host reports a block that does not exist. On a GPU that would be fatal to the process.
  const bool clamp = engine_kind() == EngineKind::kCuda;
  const at::Tensor blocks =
      cache.index_select(0, clamp ? blocks_.clamp(0, cache.size(0) - 1) : blocks_);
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
