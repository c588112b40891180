#pragma once

#include <optional>
#include <span>

#include "runtime/status.h"
#include "torch/npu_ops/attention/core.h"

// How the core divides a problem, and hands the parts to kernels.
namespace anynpu::backend::attention {

// A rectangle of one Sequence's scores, in which every row and every key is inside the band.
struct Tile : Sequence {
  Band band;  // Counted from the tile's own corner.

  // Where the tile starts on the axes of Problem::hidden.
  int64_t first_sequence = 0;
  int64_t first_row = 0;
  int64_t first_key = 0;

  Sequence whole;
  int64_t first_bit = 0;  // Of `whole`, in the dropout mask.

  int64_t corner_bit(int64_t heads) const {
    const int64_t rows_before =
        (items.begin - whole.items.begin) * heads * whole.rows.size + first_row;
    return first_bit + rows_before * whole.keys.size + first_key;
  }

  bool cut_below() const { return band.low > 1 - rows.size; }
  bool cut_above() const { return band.high < keys.size - 1; }

  // The tile's part of a tensor whose axes start with [B, N, Sq], or with [B, Nkv, Skv].
  at::Tensor rows_of(const at::Tensor& tensor) const { return part_of(tensor, rows); }
  at::Tensor keys_of(const at::Tensor& tensor) const { return part_of(tensor, keys); }
  // The same for a tensor with the axes of Problem::hidden.
  at::Tensor scores_of(at::Tensor tensor) const;

  // Writes -inf over those of the tile's scores that the band or Problem::hidden hides.
  void hide(const at::Tensor& scores, const at::Tensor& hidden) const;

 private:
  at::Tensor part_of(const at::Tensor& tensor, Range tokens) const {
    if (items.size == tensor.size(0) && tokens.size == tensor.size(2)) return tensor;
    return tensor.narrow(0, items.begin, items.size).narrow(2, tokens.begin, tokens.size);
  }
};

std::vector<Tile> tiles_of(const Problem& problem);

// The least head size from `size` on that the engine's kernels take.
int64_t aligned_head_size(int64_t size);
// Heads padded with zeros to `size` elements, each of them contiguous and, on a GPU, aligned.
at::Tensor prepared(const at::Tensor& heads, int64_t size);

// Our own kernels: forward on the host and on Hopper, and backward on Hopper where there is a mask,
// a bias or dropout. The results cover the whole problem.
namespace one_pass {

bool takes(const Problem& problem, std::span<const Tile> tiles);
Result forward(const Problem& problem, std::span<const Tile> tiles);

// On Hopper, into `result`. The problem's keys and values are blocks: see AttentionForward::table.
void forward_by_table(const Problem& problem, std::span<const Tile> tiles, const int32_t* table,
                      const Reporter& report_block, const Result& result);

bool takes_backward(const Problem& problem, std::span<const Tile> tiles);
Gradients backward(const Problem& problem, std::span<const Tile> tiles, const at::Tensor& out,
                   const Statistics& statistics, const at::Tensor& grad);

}  // namespace one_pass

// PyTorch's flash and memory-efficient kernels. They compute one tile, or on a GPU several
// that follow each other along the tokens. The results cover just those tiles.
namespace fused {

enum class Kernel : uint8_t { kHostFlash, kFlash, kCudnn, kEfficient };

struct Plan {
  Kernel kernel;
  std::optional<Tile> packed;  // The union of the tiles, if one launch takes them all.
};

// Nothing if no kernel can take every one of the tiles.
std::optional<Plan> plan(const Problem& problem, std::span<const Tile> tiles, bool for_backward);

struct Output {
  at::Tensor out;
  at::Tensor logsumexp;  // -kLargest for a row that the mask hides.
};

// `span` is the single tile, or Plan::packed.
Result forward(Kernel kernel, const Problem& problem, const Tile& span,
               std::span<const Tile> tiles);
Gradients backward(Kernel kernel, const Problem& problem, const Tile& span,
                   std::span<const Tile> tiles, const Output& output, const at::Tensor& grad);

}  // namespace fused
}  // namespace anynpu::backend::attention
