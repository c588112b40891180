#pragma once

#include <array>
#include <vector>

#include "torch/npu_ops/attention/core.h"
#include "torch/npu_ops/core/torch_call.h"

// A tile is one head's block of queries, with the blocks of keys that the mask sets for it. Tiles
// of one size make a dense batch, so the work grows with the blocks that are set.
namespace anynpu::backend::sparse {

// Some tokens for each tile, as rows of contiguous tensors of [..., D].
struct TileRows {
  // [tiles, 1, tokens, D].
  Tensor of(const Tensor& tensor) const;
  // Its inverses.
  void put(const Tensor& tensor, const Tensor& values) const;
  void add(const Tensor& sums, const Tensor& values) const;

  Tensor rows;  // [tiles, tokens]
};

struct TileBatch {
  TileRows queries, keys;
  attention::Problem problem;
};

// A call that has been checked.
struct Tiling {
  struct Side {
    int64_t heads = 0;
    int64_t tokens = 0;
    std::vector<attention::Range> sequences;
  };

  // Waits for the mask. Tiles without keys are left out.
  void for_each_batch(const TorchCall& call, c10::function_ref<void(const TileBatch&)> visit) const;

  Tensor mask;  // [sequence, head, block of queries, block of keys]
  std::array<int64_t, 2> block{};
  bool packed = false;  // TND, or else BNSD.
  Side queries, keys;
  Tensor query, key, value;  // Contiguous.
  double scale = 1;
};

}  // namespace anynpu::backend::sparse
