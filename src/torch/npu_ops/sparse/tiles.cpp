#include "torch/npu_ops/sparse/tiles.h"

#include <ATen/ops/arange.h>

#include <map>

namespace anynpu::backend::sparse {
namespace {

Tensor as_matrix(const Tensor& tensor) { return tensor.view({-1, tensor.size(-1)}); }

// Tiles of one size, by the first row of each of their blocks.
struct TileStarts {
  std::vector<int64_t> queries, keys;
};
using TilesBySize = std::map<std::array<int64_t, 2>, TileStarts>;

int64_t row_of(const Tiling::Side& side, bool packed, int64_t sequence, int64_t head,
               int64_t token) {
  return packed ? (side.sequences[sequence].begin + token) * side.heads + head
                : (sequence * side.heads + head) * side.tokens + token;
}

void add_tiles(const Tiling& tiling, int64_t sequence, int64_t head, const int64_t* mask,
               TilesBySize& tiles) {
  const auto [height, width] = tiling.block;
  const int64_t rows = tiling.queries.sequences[sequence].size,
                columns = tiling.keys.sequences[sequence].size;
  const int64_t key_head = head / (tiling.queries.heads / tiling.keys.heads);
  std::vector<int64_t> selected;
  for (int64_t row = 0; row < rows; row += height, mask += tiling.mask.size(3)) {
    int64_t keys = 0;
    selected.clear();
    for (int64_t column = 0; column < columns; column += width) {
      if (mask[column / width] == 0) continue;
      selected.push_back(row_of(tiling.keys, tiling.packed, sequence, key_head, column));
      keys += std::min(width, columns - column);
    }
    if (keys == 0) continue;
    TileStarts& starts = tiles[{std::min(height, rows - row), keys}];
    starts.queries.push_back(row_of(tiling.queries, tiling.packed, sequence, head, row));
    starts.keys.insert(starts.keys.end(), selected.begin(), selected.end());
  }
}

// Each tile has `tokens` in runs of `block`, of which only the last may be short.
TileRows expand_runs(const Tensor& starts, int64_t block, int64_t tokens, int64_t step) {
  const Tensor run = at::arange(0, std::min(block, tokens) * step, step, starts.options());
  return {starts.unsqueeze(2).add(run).flatten(1).narrow(1, 0, tokens).contiguous()};
}

}  // namespace

Tensor TileRows::of(const Tensor& tensor) const {
  return as_matrix(tensor)
      .index_select(0, rows.flatten())
      .view({rows.size(0), 1, rows.size(1), tensor.size(-1)});
}

void TileRows::put(const Tensor& tensor, const Tensor& values) const {
  as_matrix(tensor).index_copy_(0, rows.flatten(),
                                values.reshape({rows.numel(), -1}).to(tensor.scalar_type()));
}

void TileRows::add(const Tensor& sums, const Tensor& values) const {
  as_matrix(sums).index_add_(0, rows.flatten(),
                             values.reshape({rows.numel(), -1}).to(sums.scalar_type()));
}

void Tiling::for_each_batch(const TorchCall& call,
                            c10::function_ref<void(const TileBatch&)> visit) const {
  if (query.numel() == 0 || key.numel() == 0) return;
  const std::vector<int64_t> set = call.read(mask);
  TilesBySize tiles;
  for (int64_t i = 0; i < mask.size(0) * queries.heads; ++i) {
    add_tiles(*this, i / queries.heads, i % queries.heads,
              set.data() + i * mask.size(2) * mask.size(3), tiles);
  }

  const int64_t budget = call.on_host() ? 1 << 21 : 1 << 27;  // The values that a batch copies.
  for (const auto& [size, starts] : tiles) {
    const auto [rows, columns] = size;
    const int64_t count = std::ssize(starts.queries);
    const Tensor first_rows = attention::upload(starts.queries, at::kLong, mask).view({count, 1}),
                 first_keys = attention::upload(starts.keys, at::kLong, mask).view({count, -1});
    const int64_t step = std::max<int64_t>(budget / ((rows + columns) * query.size(-1)), 1);
    for (int64_t begin = 0; begin < count; begin += step) {
      const int64_t end = std::min(begin + step, count);
      const TileRows asking =
          expand_runs(first_rows.slice(0, begin, end), rows, rows, packed ? queries.heads : 1);
      const TileRows asked =
          expand_runs(first_keys.slice(0, begin, end), block[1], columns, packed ? keys.heads : 1);
      visit({asking,
             asked,
             {.query = asking.of(query),
              .key = asked.of(key),
              .value = asked.of(value),
              .scale = scale,
              .sequences = {{{0, end - begin}, {0, rows}, {0, columns}}}}});
    }
  }
}

}  // namespace anynpu::backend::sparse
