// A warp sums one tile of one token, with kBatch rows in flight.

#include <algorithm>

#include "ops/core/tile.cuh"
#include "ops/moe/cuda/lane_slot.cuh"
#include "ops/moe/kernels/rows.h"

namespace anynpu::ops::moe {
namespace {

constexpr int kWarps = 2;

template <class Tile, int kBatch, bool kBias>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    combine_tiles(const Combine combine, const unsigned tiles) {
  using T = Tile::Value;
  const Slots& slots = combine.slots;
  const unsigned warp = blockIdx.x * kWarps + warp_id();
  const int64_t token = warp / tiles;
  const int64_t column = int64_t{warp % tiles} * Tile::kWidth;
  const int left = Tile::columns_left(combine.width, column);
  const auto tile_in = [&](const void* matrix, int64_t row) {
    return static_cast<const T*>(matrix) + row * combine.width + column;
  };
  await_earlier_kernels();
  if (token >= slots.tokens) return;

  float sums[Tile::kSize] = {};
#pragma unroll
  for (const void* residual : combine.residuals) {
    if (residual == nullptr) break;
    Tile tile;
    tile.load(tile_in(residual, token), left);
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) sums[i] += tile[i];
  }

  bool stray = false;
  const int64_t end = slots.first(token + 1);
  for (int64_t first = slots.first(token); first < end; first += kWarpSize) {
    const LaneSlot slot(slots, combine.weights, token, first + lane_id(), end, stray);
    if (combine.probs && column == 0 && first + lane_id() < end)
      combine.probs(first + lane_id(), slot.row);
    unsigned live =
        __ballot_sync(kAllLanes, slot.row >= 0 && (slot.weight != 0 || !combine.skip_zero_weights));
    while (live != 0) {
      Tile batch[kBatch];
      unsigned unloaded = live;
#pragma unroll
      for (Tile& tile : batch) {
        if (unloaded == 0) break;
        tile.load(tile_in(combine.rows, slot.row_of(pop_lane(unloaded))), left);
      }
#pragma unroll
      for (const Tile& tile : batch) {
        if (live == 0) break;
        const int lane = pop_lane(live);
        const float factor = slot.weight_of(lane);
        if (const int32_t expert = kBias ? combine.bias.row(first + lane) : -1; expert >= 0) {
          Tile bias;
          bias.load(tile_in(combine.bias.values, expert), left);
#pragma unroll
          for (int i = 0; i < Tile::kSize; ++i) sums[i] += factor * (tile[i] + bias[i]);
        } else {
#pragma unroll
          for (int i = 0; i < Tile::kSize; ++i) sums[i] += factor * tile[i];
        }
      }
    }
  }
  Tile::store(static_cast<T*>(combine.out) + token * combine.width + column, left,
              [&](int i) { return sums[i]; });
  if (stray) report_strays(slots, token);
}

template <class Tile, int kBatch, bool kBias = false>
void launch_tiles(const Combine& combine, cudaStream_t stream) {
  const int64_t tiles = std::max<int64_t>(ceil_div(combine.width, Tile::kWidth), 1);
  launch_grid(combine_tiles<Tile, kBatch, kBias>,
              {ceil_div(combine.slots.tokens * tiles, kWarps), kWarps * kWarpSize}, stream, combine,
              static_cast<unsigned>(tiles));
}

void launch(const Combine& combine, cudaStream_t stream) {
  const int64_t row_bytes = combine.width * size_of(combine.dtype);
  const bool aligned = aligned_to(16, row_bytes, combine.rows, combine.out, combine.residuals[0],
                                  combine.residuals[1]);
  dispatch_float(combine.dtype, [&]<class T>() {
    if (combine.bias.count > 0) return launch_tiles<Tile<T, false, 1>, 4, true>(combine, stream);
    if (!aligned) return launch_tiles<Tile<T, false, 1>, 4>(combine, stream);
    if (combine.slots.tokens < kFewTokens)
      return launch_tiles<Tile<T, true, 1>, 8>(combine, stream);
    if (lone(combine.slots) && row_bytes >= 2048)
      return launch_tiles<Tile<T, true, 4>, 1>(combine, stream);
    if (sparse(combine.slots)) return launch_tiles<Tile<T, true, 2>, 2>(combine, stream);
    launch_tiles<Tile<T, true, 2>, 4>(combine, stream);
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(Combine, launch);

}  // namespace anynpu::ops::moe
