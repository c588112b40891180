#pragma once

#include <algorithm>

#include "ops/core/wgmma.cuh"
#include "ops/matmul/product.h"

// How a grouped product is cut into tiles, and what the warps of a block share.
//
// The tensor cores compute the transposed product: the result's columns are an instruction's 64
// fixed rows, and its rows are the instruction's free width. So a group's last tile, and a group of
// a few rows in decoding, cost only what they hold.
namespace anynpu::ops::product {

using hopper::kGroupThreads;
using hopper::kGroupWarps;
using hopper::kPanelRowBytes;

inline constexpr int kConsumers = 2;
inline constexpr int kThreads = (1 + kConsumers) * kGroupThreads;
inline constexpr int kProducerRegisters = 40;
inline constexpr int kConsumerRegisters = 232;

// Operands move in panels of 64 rows of 128 bytes. A consumer has two panels of result columns.
inline constexpr int kPanelRows = 64;
inline constexpr int kPanelBytes = kPanelRows * kPanelRowBytes;
inline constexpr int kConsumerColumns = 2 * kPanelRows;
inline constexpr int kBoxRows = 32;  // Results leave through shared memory, in boxes of one panel.
using Box = uint4[kBoxRows][kPanelRowBytes / kPieceBytes];

// [layers, rows, width] of 16-bit values, with a map for boxes. Strides are in elements.
struct ResultMap {
  CUtensorMap map;
  void* data;
  int64_t row_stride, layer_stride;
  int width;
};

constexpr int tiles_for(int size, int tile) { return (size + tile - 1) / tile; }

// Consumers either work `together` on one wide tile, which reads less, or take turns with narrow
// ones, so that one multiplies while the other writes its result.
template <class Operands, bool kWorkTogether>
struct Tiling {
  static constexpr int kRows = Operands::kMaxRows;
  static constexpr bool kTogether = kWorkTogether;
  static constexpr int kSharers = kTogether ? kConsumers : 1;
  static constexpr int kColumnPanels = 2 * kSharers;
  static constexpr int kRowsOffset = kSharers * Operands::kConsumerWeightBytes;
  static constexpr int kStageBytes = kRowsOffset + tiles_for(kRows, kPanelRows) * kPanelBytes;
  // Of a consumer. Those that work together stand idle until their last box is staged.
  static constexpr int kBoxes = kTogether ? Operands::kBoxes : 2;
  static constexpr int kStages = (220 * 1024 - kConsumers * kBoxes * sizeof(Box)) / kStageBytes;
};

struct Tile {
  int group;
  int row;
  int rows;  // 0 after the last tile.
  int column;
  int steps;       // Each takes one stage. With none, the product is zero.
  uint32_t turn;   // The first step's, in the ring of stages.
  int begin, end;  // The group's rows.
};

// What a consumer applies to its sums: see GroupedMatmul.
template <int kRows>
struct Factors {
  int32_t sum_bias[kConsumerColumns];
  float scale[kConsumerColumns];
  float bias[kConsumerColumns];
  float row_scale[kRows];
};

inline constexpr int kQueuedTiles = 4;

template <class Shape>
struct Shared {
  alignas(hopper::kPanelAlignment) unsigned char memory[Shape::kStages][Shape::kStageBytes];
  Box boxes[kConsumers][Shape::kBoxes];
  Factors<Shape::kRows> factors[kConsumers];
  Tile queue[kQueuedTiles];
  hopper::Ring<Shape::kStages> stages;
  hopper::Ring<kQueuedTiles> tiles;
  hopper::Barrier may_multiply[kConsumers];

  __device__ uint32_t stage_at(uint32_t turn) const {
    return shared_address(memory) + stages.stage(turn) * Shape::kStageBytes;
  }
};

// For the warps of one warpgroup: 0 is the producer.
__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kGroupThreads) : "memory");
}

__device__ inline int thread_in_group() { return static_cast<int>(threadIdx.x % kGroupThreads); }

// Places the tile with this number in a result of `rows` rows. Tiles that run at the same time lie
// in a band of rows, and so find each other's operands in the L2 cache.
template <class Shape>
__device__ void place(Tile& tile, int number, int rows, int column_tiles, int tile_columns) {
  constexpr int kBand = 16;
  const int row_tiles = tiles_for(rows, Shape::kRows);
  const int band = number / (kBand * column_tiles) * kBand;
  const int height = std::min(int{kBand}, row_tiles - band);
  const int within = number - band * column_tiles;
  const int index = band + within % height;
  tile.column = within / height * tile_columns;

  // A thin last tile would wait for its weights, so it takes rows from the one before.
  const int last_rows = rows - (row_tiles - 1) * Shape::kRows;
  const int moved =
      Shape::kRows == 3 * kPanelRows && row_tiles > 1 && last_rows <= kPanelRows ? kPanelRows : 0;
  const auto start = [&](int i) { return i * Shape::kRows - (i == row_tiles - 1 ? moved : 0); };
  tile.row = start(index);
  tile.rows = std::min(start(index + 1), rows) - tile.row;
}

// The rows after the last group count as group number `groups.count`.
__device__ inline int end_of(const RowGroups& groups, int group) {
  if (group < 0) return 0;
  return group < groups.count && groups.ends != nullptr ? groups.ends[group] : groups.rows;
}

// Finds the group that has a given tile of rows, for numbers that only grow. Used by a whole warp.
template <class Shape>
class GroupCursor {
 public:
  // Makes `row_tile` the number of the group's first. Past the end, the group is above all others.
  __device__ int seek(const RowGroups& groups, int& row_tile) {
    for (; group_ <= groups.count; group_ += kWarpSize) {
      const int group = group_ + lane_id();
      const int own = tiles_for(end_of(groups, group) - end_of(groups, group - 1), Shape::kRows);
      int through = own;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, distance);
        if (lane_id() >= distance) through += earlier;
      }
      unsigned reached = __ballot_sync(kAllLanes, first_tile_ + through > row_tile);
      if (const int lane = pop_lane(reached); lane >= 0) {
        row_tile = first_tile_ + __shfl_sync(kAllLanes, through - own, lane);
        return group_ + lane;
      }
      first_tile_ += __shfl_sync(kAllLanes, through, kWarpSize - 1);
    }
    return group_;
  }

 private:
  int group_ = 0;
  int first_tile_ = 0;
};

}  // namespace anynpu::ops::product
