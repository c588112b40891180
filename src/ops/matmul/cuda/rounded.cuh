#pragma once

#include "ops/matmul/cuda/operands.cuh"

// From a consumer's sums to memory. They are rounded, and turned in shared memory into boxes of 32
// rows of one panel. The copy engine writes those out while the next tile is multiplied.
namespace anynpu::ops::product {

inline constexpr int kPieceValues = 8;
inline constexpr int kBoxPieces = kPanelRows / kPieceValues;  // In a row.

// The part of a tile that one consumer writes.
struct Part {
  int consumer;
  int row, rows;
  int column;
};

__device__ inline uint4& piece_of(Box& box, int row, int piece) {
  return box[row][piece ^ (row % 8)];
}

__device__ inline uint4& piece_at(void* matrix, int64_t index) {
  return *reinterpret_cast<uint4*>(static_cast<uint16_t*>(matrix) + index);
}

// Where a part's panels go: side by side in one layer of the result, or else each in its own.
struct Destination {
  const ResultMap& result;
  int layer = 0;
  bool panels_are_layers = false;

  // By the whole consumer. The copy engine cannot stop at a group's last row, so threads write that
  // box.
  __device__ __forceinline__ void write(Box& box, const Part& part, int first, int panel) const {
    const int column = part.column + (panels_are_layers ? 0 : panel * kPanelRows);
    const int own_layer = layer + (panels_are_layers ? panel : 0);
    if (first + kBoxRows <= part.rows) {
      if (thread_in_group() != 0) return;
      return hopper::store_panel(result.map, column, part.row + first, own_layer,
                                 shared_address(box));
    }
    const int piece = thread_in_group() % kBoxPieces;
    if (column + piece * kPieceValues >= result.width) return;
#pragma unroll 1
    for (int row = thread_in_group() / kBoxPieces; first + row < part.rows;
         row += kGroupThreads / kBoxPieces) {
      piece_at(result.data, own_layer * result.layer_stride +
                                (part.row + first + row) * result.row_stride + column +
                                piece * kPieceValues) = piece_of(box, row, piece);
    }
  }
};

// A thread's sums as pairs of 16-bit values, which leaves half its registers to the epilogue. Two
// pairs hold four sums: by column, or if the thread's columns are neighbours, by row.
template <int kRows>
struct Rounded {
  uint32_t pairs[2][kRows / 4];

  // `value(panel, i)` gives a sum, and `round` a pair.
  template <class Value, class Round>
  __device__ __forceinline__ void set(bool neighbours, const Value& value, const Round& round) {
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4) {
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        const float second = value(panel, i + 1), third = value(panel, i + 2);
        pairs[panel][i / 2] = round(value(panel, i), neighbours ? third : second);
        pairs[panel][i / 2 + 1] = round(neighbours ? second : third, value(panel, i + 3));
      }
    }
  }

  // Fills kPanels boxes.
  template <int kPanels>
  __device__ __forceinline__ void stage(int first_row, const OwnColumns& columns,
                                        Box* boxes) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int row = 0; row < kBoxRows; row += 16) {
        const uint32_t* own = pairs[panel] + (first_row + row) / 4;
        if (columns.neighbours) {
          const int column = columns.of(panel, 0);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            uint4& target =
                piece_of(boxes[column / kPanelRows], row + i / 2 * 8 + i % 2 + lane_column(),
                         column % kPanelRows / kPieceValues);
            reinterpret_cast<uint32_t*>(&target)[column % kPieceValues / 2] = own[i];
          }
        } else {
          const int matrix = lane_id() / 8;
          hopper::store_transposed(&piece_of(boxes[panel], row + matrix / 2 * 8 + lane_id() % 8,
                                             warp_id() % kGroupWarps * 2 + matrix % 2),
                                   {own[0], own[1], own[2], own[3]});
        }
      }
    }
  }

  // Calls `write(first_row, rows)` whenever the boxes hold as many of the first kPanels panels'
  // rows as they can.
  template <int kPanels, int kBoxes, class Write>
  __device__ __forceinline__ void for_each_batch(const Part& part, const OwnColumns& columns,
                                                 Box* boxes, const Write& write) const {
    constexpr int kBatchRows = kBoxes / kPanels * kBoxRows;
#pragma unroll 1
    for (int first = 0; first < part.rows; first += kBatchRows) {
      if (thread_in_group() == 0) hopper::await_reads_of_stores();
      sync_warpgroup(1 + part.consumer);
#pragma unroll
      for (int row = 0; row < kRows; row += kBoxRows) {
        if (row / kBatchRows * kBatchRows == first && row < part.rows) {
          stage<kPanels>(row, columns, boxes + row % kBatchRows / kBoxRows * kPanels);
        }
      }
      hopper::publish_shared_writes();
      sync_warpgroup(1 + part.consumer);
      write(first, std::min(int{kBatchRows}, part.rows - first));
    }
  }

  template <int kPanels, int kBoxes>
  __device__ __forceinline__ void store(const Part& part, const OwnColumns& columns,
                                        Box (&boxes)[kBoxes], const Destination& to) const {
    for_each_batch<kPanels, kBoxes>(part, columns, boxes, [&](int first, int rows) {
#pragma unroll 1
      for (int box = thread_in_group() == 0 ? 0 : rows / kBoxRows * kPanels;
           box / kPanels * kBoxRows < rows; ++box) {
        to.write(boxes[box], part, first + box / kPanels * kBoxRows, box % kPanels);
      }
      if (thread_in_group() == 0) hopper::end_batch_of_stores();
    });
  }
};

}  // namespace anynpu::ops::product
