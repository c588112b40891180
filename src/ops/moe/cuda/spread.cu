#include "ops/moe/cuda/spread.cuh"

#include <algorithm>

#include "ops/moe/cuda/bulk_copy.cuh"
#include "ops/moe/cuda/lane_slot.cuh"
#include "ops/moe/cuda/pieces.cuh"
#include "ops/moe/cuda/sweep.cuh"

namespace anynpu::ops::moe {
namespace {

constexpr int kWarps = 8;

Sweep sweep_for(const Spread& spread, bool after_sort, int block_threads, cudaStream_t stream) {
  if (after_sort) return {};
  return {spread.slots, spread.out, spread.out_rows, spread.row_bytes, block_threads, stream};
}

// A warp reads one piece of one token, if any slot wants it, and stores it to each live row.
template <class Piece>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    spread_pieces(const Spread spread, const ValueCopy probs, const Sweep sweep,
                  const unsigned pieces) {
  const Slots& slots = spread.slots;
  if (blockIdx.x < sweep.blocks()) return sweep.run(slots);
  const unsigned warp = (blockIdx.x - sweep.blocks()) * kWarps + warp_id();
  const int64_t token = warp / pieces;
  await_earlier_kernels();
  if (token >= slots.tokens) return;

  bool stray = false;
  const int64_t end = slots.first(token + 1);
  for (int64_t first = slots.first(token); first < end; first += kWarpSize) {
    const LaneSlot slot(slots, {}, token, first + lane_id(), end, stray);
    unsigned live = __ballot_sync(kAllLanes, slot.row >= 0);
    if (live == 0) continue;
    const Piece piece(spread.tokens, token, spread.row_bytes, warp % pieces);
    if (probs && slot.row >= 0 && warp % pieces == 0) probs(slot.row, first + lane_id());
    while (live != 0) piece.store(spread.out, slot.row_of(pop_lane(live)));
  }
  if (stray) report_strays(slots, token);
}

template <class Piece>
void launch_pieces(const Spread& spread, const ValueCopy& probs, bool after_sort,
                   cudaStream_t stream) {
  const Sweep sweep = sweep_for(spread, after_sort, kWarps * kWarpSize, stream);
  const int64_t pieces = std::max<int64_t>(ceil_div(spread.row_bytes, Piece::kBytes), 1);
  launch_grid(spread_pieces<Piece>,
              {sweep.blocks() + ceil_div(spread.slots.tokens * pieces, kWarps), kWarps * kWarpSize},
              stream, spread, probs, sweep, static_cast<unsigned>(pieces));
}

struct BulkPlan {
  unsigned pieces;  // Of a row.
  int piece_bytes;
  int tokens_per_block;
  unsigned early_blocks;  // These fetch their pieces while the sort still runs.
  bool evict_first;
};

// The same through the copy engine, whose long bursts suit the memory better. A block is one warp,
// with a lane for each slot of its tokens.
__global__ void __launch_bounds__(kWarpSize)
    spread_in_bulk(const Spread spread, const ValueCopy probs, const Sweep sweep,
                   const BulkPlan plan) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(128) char buffers[];
  __shared__ BulkFetch pieces;
  const Slots& slots = spread.slots;
  if (blockIdx.x < sweep.blocks()) return sweep.run(slots);
  const unsigned block = blockIdx.x - sweep.blocks();
  const int member = lane_id() / static_cast<int>(slots.topk);
  const int choice = lane_id() % static_cast<int>(slots.topk);
  const int64_t token = int64_t{block / plan.pieces} * plan.tokens_per_block + member;
  const int64_t slot = token * slots.topk + choice;
  const bool has_slot = member < plan.tokens_per_block && token < slots.tokens;
  const int64_t offset = int64_t{block % plan.pieces} * plan.piece_bytes;
  const auto bytes =
      static_cast<unsigned>(min(spread.row_bytes - offset, int64_t{plan.piece_bytes}));
  const char* source = static_cast<const char*>(spread.tokens) + token * spread.row_bytes + offset;
  char* buffer = buffers + member * plan.piece_bytes;

  pieces.init();
  const bool early = block < plan.early_blocks;
  if (early) pieces.fetch(buffer, source, has_slot && choice == 0 ? bytes : 0);
  await_earlier_kernels();
  const int32_t place = has_slot ? slots.place(token, slot) : -1;
  const int32_t row = slots.row_at(place);
  if (!early) {
    const unsigned live_of_token = __ballot_sync(kAllLanes, row >= 0) >> (lane_id() - choice);
    pieces.fetch(buffer, source, __ffs(static_cast<int>(live_of_token)) - 1 == choice ? bytes : 0);
  }
  if (probs && row >= 0 && offset == 0) probs(row, slot);
  pieces.wait();
  if (row >= 0)
    bulk_store(static_cast<char*>(spread.out) + row * spread.row_bytes + offset, buffer, bytes,
               plan.evict_first);
  if (slots.is_stray(place)) slots.report(place, slots.places);
#endif
}

void launch_bulk(const Spread& spread, const ValueCopy& probs, bool after_sort,
                 cudaStream_t stream) {
  constexpr int64_t kMinBlockBytes = 4 << 10;
  constexpr int64_t kMaxBlockBytes = 16 << 10;
  const Slots& slots = spread.slots;
  const int64_t pieces = ceil_div(spread.row_bytes, kMaxBlockBytes);
  const int64_t piece_bytes = ceil_div(spread.row_bytes, pieces * 128) * 128;
  const int64_t group =
      std::clamp<int64_t>(kMinBlockBytes / piece_bytes, 1, kWarpSize / slots.topk);
  const int64_t blocks = ceil_div(slots.tokens, group) * pieces;
  int64_t shared_bytes = group * piece_bytes;

  // If many tokens have no live slot, an early fetch is a gamble worth only what the sort hides.
  const bool gaps = slots.rows < 2 * slots.tokens && slots.rows < slots.tokens * slots.topk;
  const int64_t early_blocks = gaps ? (int64_t{6} << 20) / shared_bytes : blocks;
  const bool beyond_l2 = slots.rows * spread.row_bytes > (int64_t{48} << 20);
  // With about as many reads as writes, fewer large pieces in flight are faster.
  if (sparse(slots) && shared_bytes > kMinBlockBytes)
    shared_bytes = shared_bytes > kMaxBlockBytes / 2 ? 45 << 10 : kMaxBlockBytes;

  const BulkPlan plan{static_cast<unsigned>(pieces), static_cast<int>(piece_bytes),
                      static_cast<int>(group), static_cast<unsigned>(after_sort ? early_blocks : 0),
                      beyond_l2 && !sparse(slots)};
  const Sweep sweep = sweep_for(spread, after_sort, kWarpSize, stream);
  launch_grid(spread_in_bulk,
              {sweep.blocks() + blocks, kWarpSize, static_cast<size_t>(shared_bytes)}, stream,
              spread, probs, sweep, plan);
}

void launch_rows(const Spread& spread, const ValueCopy& probs, bool after_sort,
                 cudaStream_t stream) {
  const Slots& slots = spread.slots;
  const bool lane_per_slot = slots.offsets == nullptr && slots.topk >= 1 && slots.topk <= kWarpSize;
  if (!rows_aligned(spread)) {
    launch_pieces<ShiftedPiece<4>>(spread, probs, after_sort, stream);
  } else if (runs_sm90() && lane_per_slot && spread.row_bytes >= 512) {
    launch_bulk(spread, probs, after_sort, stream);
  } else {
    launch_pieces<AlignedPiece<2>>(spread, probs, after_sort, stream);
  }
}

void launch(const Spread& spread, cudaStream_t stream) { launch_rows(spread, {}, false, stream); }

}  // namespace

void launch_after_sort(const Spread& spread, const ValueCopy& probs, cudaStream_t stream) {
  launch_rows(spread, probs, true, stream);
}

ANYNPU_CUDA_KERNEL(Spread, launch);

}  // namespace anynpu::ops::moe
