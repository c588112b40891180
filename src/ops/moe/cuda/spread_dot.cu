// A block takes one token, or a share of its slots. A warp keeps a tile of the token in registers
// while it visits the live slots, and lane j gathers the warp's part of slot j's dot.

#include <algorithm>

#include "ops/core/tile.cuh"
#include "ops/moe/cuda/lane_slot.cuh"
#include "ops/moe/cuda/sweep.cuh"
#include "ops/moe/kernels/rows.h"

namespace anynpu::ops::moe {
namespace {

constexpr int kMaxWarps = 8;

template <class Tile, int kBatch, bool kBias>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize)
    spread_dot_tiles(const SpreadDot spread, const Sweep sweep, const unsigned shares) {
  using T = Tile::Value;
  __shared__ float warp_dots[kMaxWarps][kWarpSize];
  const Slots& slots = spread.slots;
  if (blockIdx.x < sweep.blocks()) return sweep.run(slots);
  const unsigned block = blockIdx.x - sweep.blocks();
  const int64_t token = block / shares;
  await_earlier_kernels();

  bool stray = false;
  const int64_t end = slots.first(token + 1);
  for (int64_t first = slots.first(token) + block % shares; first < end;
       first += kWarpSize * shares) {
    const int64_t own_slot = first + lane_id() * shares;
    const LaneSlot slot(slots, spread.weights, token, own_slot, end, stray);
    const unsigned all_live = __ballot_sync(kAllLanes, slot.row >= 0);

    float dot = 0;
    for (int64_t column = warp_id() * Tile::kWidth; column < spread.width && all_live != 0;
         column += warp_count() * Tile::kWidth) {
      const int left = Tile::columns_left(spread.width, column);
      const auto offset = [&](int64_t of_row) { return of_row * spread.width + column; };
      Tile values;
      values.load(static_cast<const T*>(spread.tokens) + offset(token), left);
      for (unsigned live = all_live; live != 0;) {
        Tile batch[kBatch];
        unsigned unloaded = live;
#pragma unroll
        for (Tile& tile : batch) {
          if (unloaded == 0) break;
          tile.load(static_cast<const T*>(spread.rows) + offset(slot.row_of(pop_lane(unloaded))),
                    left);
        }
#pragma unroll
        for (const Tile& tile : batch) {
          if (live == 0) break;
          const int lane = pop_lane(live);
          const float factor = slot.weight_of(lane);
          Tile::store(static_cast<T*>(spread.out) + offset(slot.row_of(lane)), left,
                      [&](int i) { return factor * values[i]; });
          float sum = 0;
          if (const int32_t expert = kBias ? spread.bias.row(first + lane * shares) : -1;
              expert >= 0) {
            Tile bias;
            bias.load(static_cast<const T*>(spread.bias.values) + offset(expert), left);
#pragma unroll
            for (int i = 0; i < Tile::kSize; ++i) sum = fmaf(values[i], tile[i] + bias[i], sum);
          } else {
#pragma unroll
            for (int i = 0; i < Tile::kSize; ++i) sum = fmaf(values[i], tile[i], sum);
          }
          sum = warp_sum(sum);
          if (lane_id() == lane) dot += sum;
        }
      }
    }

    warp_dots[warp_id()][lane_id()] = dot;
    __syncthreads();
    if (warp_id() == 0 && own_slot < end) {
      for (int warp = 1; warp < warp_count(); ++warp) dot += warp_dots[warp][lane_id()];
      spread.dots.set(own_slot, dot);
    }
    if (first + kWarpSize * shares < end) __syncthreads();
  }
  if (stray) report_strays(slots, token);
}

template <class Tile, int kBatch, bool kBias = false>
void launch_tiles(const SpreadDot& spread, int64_t least_shares, cudaStream_t stream) {
  const Slots& slots = spread.slots;
  // As few rounds as can be, and then as few idle warps.
  const int64_t tiles = std::max<int64_t>(ceil_div(spread.width, Tile::kWidth), 1);
  const auto warps = static_cast<int>(ceil_div(tiles, ceil_div(tiles, kMaxWarps)));
  const int64_t shares = std::max<int64_t>(
      std::min(std::max(kFewTokens / (slots.tokens + 1) + 1, least_shares), slots.topk), 1);
  const int threads = warps * kWarpSize;
  const Sweep sweep(slots, spread.out, spread.out_rows, spread.width * size_of(spread.dtype),
                    threads, stream);
  launch_grid(spread_dot_tiles<Tile, kBatch, kBias>,
              {sweep.blocks() + slots.tokens * shares, threads}, stream, spread, sweep,
              static_cast<unsigned>(shares));
}

void launch(const SpreadDot& spread, cudaStream_t stream) {
  const int64_t row_bytes = spread.width * size_of(spread.dtype);
  const bool aligned = aligned_to(16, row_bytes, spread.tokens, spread.rows, spread.out);
  const bool narrow = row_bytes <= 2048;
  const bool one_row_at_a_time = sparse(spread.slots) || spread.slots.tokens < kFewTokens || narrow;
  // Shorter blocks leave less of the GPU idle at the end, and find the token in the cache.
  const int64_t shares = narrow || lone(spread.slots) ? 1 : 2;
  dispatch_float(spread.dtype, [&]<class T>() {
    if (spread.bias.count > 0) return launch_tiles<Tile<T, false, 2>, 1, true>(spread, 1, stream);
    if (!aligned) return launch_tiles<Tile<T, false, 4>, 1>(spread, 1, stream);
    if (one_row_at_a_time) return launch_tiles<Tile<T, true, 4>, 1>(spread, shares, stream);
    launch_tiles<Tile<T, true, 4>, 2>(spread, shares, stream);
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(SpreadDot, launch);

}  // namespace anynpu::ops::moe
