#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "ops/matmul/cuda/integer_tiles.cuh"
#include "ops/matmul/cuda/tiles.cuh"

// The warpgroup that takes tiles from the counter and fills the stages. The copy engine brings
// whole panels, one of each operand for each warp. Picked rows, and a group's last where they are
// summed over, come by each thread's own copies. A step leaves time for about a hundred
// instructions, so the loops do little but copy.
namespace anynpu::ops::product {

inline constexpr int kRowPieces = kPanelRowBytes / kPieceBytes;
inline constexpr int kRowsAtOnce = kGroupThreads / kRowPieces;
inline constexpr int kCopiesInPanel = kPanelRows / kRowsAtOnce;

// A thread copies the same piece of every 16th row.
struct OwnPiece {
  int row = thread_in_group() / kRowPieces;
  int byte = thread_in_group() % kRowPieces * kPieceBytes;
  uint32_t offset = row * kPanelRowBytes + (byte ^ (row % 8 * kPieceBytes));

  // To the `number`th of the thread's rows in `panels`, if `wanted`. Bytes after `size` are zero.
  __device__ void copy(uint32_t panels, int number, const char* source, int size,
                       bool wanted) const {
    asm volatile(
        "{\n"
        ".reg .pred wanted;\n"
        "setp.ne.b32 wanted, %3, 0;\n"
        "@wanted cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;\n"
        "}" ::"r"(panels + offset + number * kRowsAtOnce * kPanelRowBytes),
        "l"(source), "r"(size), "r"(int{wanted})
        : "memory");
  }
};

__device__ inline const char* row_at(const PickedRows& rows, uint32_t row, int byte) {
  return static_cast<const char*>(rows.data) + byte +
         uint64_t{row} * static_cast<uint32_t>(rows.stride);
}

// The stage is full once this thread's copies so far have landed, and the others'.
__device__ inline void arrive_with_copies(hopper::Barrier& full) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full.address())
               : "memory");
}

struct MatmulJob {
  CUtensorMap weight_map;
  CUtensorMap x_map;  // Unless x is picked.
  ResultMap y, hidden;
  GroupedMatmul product;
  int row_bytes;      // Of x.
  int panel_columns;  // Of the result, for each panel: halved by SwiGLU.
  int column_tiles;

  __device__ bool copies() const { return product.x.picked != nullptr; }
};

struct OuterProductJob {
  CUtensorMap left_map;  // Each unless it is picked.
  CUtensorMap right_map;
  ResultMap y;
  GroupedOuterProduct product;
  int column_tiles;

  __device__ bool copies() const { return true; }
};

template <class Shape>
__device__ Tile find_tile(const MatmulJob& job, int number, GroupCursor<Shape>& cursor) {
  const RowGroups& groups = job.product.groups;
  int row_tile = number / job.column_tiles;
  Tile tile{.group = cursor.seek(groups, row_tile)};
  if (tile.group > groups.count) return tile;
  tile.begin = end_of(groups, tile.group - 1);
  place<Shape>(tile, number - row_tile * job.column_tiles, end_of(groups, tile.group) - tile.begin,
               job.column_tiles, Shape::kColumnPanels * job.panel_columns);
  tile.row += tile.begin;
  tile.steps = tile.group < groups.count ? tiles_for(job.row_bytes, kPanelRowBytes) : 0;
  return tile;
}

template <class Shape>
__device__ Tile find_tile(const OuterProductJob& job, int number, GroupCursor<Shape>& /*cursor*/) {
  const GroupedOuterProduct& product = job.product;
  const int in_group = tiles_for(product.left_width, Shape::kRows) * job.column_tiles;
  Tile tile{.group = number / in_group};
  if (tile.group >= product.groups.count) return tile;
  place<Shape>(tile, number % in_group, product.left_width, job.column_tiles,
               Shape::kColumnPanels * kPanelRows);
  tile.begin = end_of(product.groups, tile.group - 1);
  tile.end = end_of(product.groups, tile.group);
  tile.steps = tiles_for(tile.end - tile.begin, kPanelRows);
  return tile;
}

// Where a panel of weights is at the first step, and how far each step moves it. Maps count in
// units of two bytes.
struct PanelPath {
  int inner, outer;
  int inner_step, outer_step;
};

template <class Operands>
__device__ PanelPath weight_path(const GroupedMatmul& product, const Tile& tile, int panel) {
  const int column = product.epilogue == GroupedMatmul::Epilogue::kSwiGlu
                         ? tile.column + panel / 2 * kPanelRows + panel % 2 * product.outputs
                         : tile.column + panel * kPanelRows;
  if (product.transposed) return {0, column, hopper::kPanelColumns, 0};
  if (Operands::kBytes == 2) return {column, 0, 0, kPanelRows};
  // A panel has all of a consumer's columns, for half a step.
  return {(tile.column + panel / 2 * kConsumerColumns) / 2, panel % 2 * kPanelRows, 0,
          2 * kPanelRows};
}

// For integer weights. Each warp also brings one row of their parameters.
template <class Operands, class Shape>
  requires(Operands::kIntegerBits != 0)
__device__ void load_tile(const MatmulJob& job, const Tile& tile, Shared<Shape>& shared) {
  using Places = typename Operands::Places;
  const GroupedMatmul& product = job.product;
  const int warp = uniform(warp_id()), row_panel = kGroupWarps - 1 - warp;
  const int boxes = product.transposed ? 1 : Places::kBytes / kPanelBytes;
  const int weight_bytes = warp < boxes ? Places::kBytes / boxes : 0;
  const bool has_rows = row_panel * kPanelRows < tile.rows;
  const auto* parameters = static_cast<const uint16_t*>(
      warp < integers::kChunks ? product.integers.scale : product.integers.offset);
  const int parameter_bytes =
      parameters == nullptr ? 0
                            : 2 * std::min(int{integers::kColumns}, product.outputs - tile.column);
  const int runs = tiles_for(product.inputs, product.integers.run);
  parameters += int64_t{tile.group} * runs * product.outputs + tile.column;
  constexpr int kInUnit = 16 / Operands::kIntegerBits;

#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    hopper::Barrier& full = shared.stages.acquire(tile.turn + step);
    const uint32_t stage = shared.stage_at(tile.turn + step);
    const int input = step * integers::kDepth;
    if (!cute::elect_one_sync()) continue;
    full.arrive_expecting(weight_bytes + int{has_rows} * kPanelBytes + parameter_bytes);
    if (weight_bytes > 0) {
      hopper::load_panel(stage + warp * kPanelBytes, job.weight_map,
                         product.transposed ? input / kInUnit
                                            : tile.column / kInUnit + warp * hopper::kPanelColumns,
                         product.transposed ? tile.column : input, tile.group, 0, full);
    }
    if (has_rows) {
      hopper::load_panel(stage + Shape::kRowsOffset + row_panel * kPanelBytes, job.x_map, input,
                         tile.row + row_panel * kPanelRows, 0, 0, full);
    }
    if (parameter_bytes > 0) {
      const int own = input + warp % integers::kChunks * integers::kChunkDepth;
      const int64_t run = std::min(own / product.integers.run, runs - 1);
      hopper::load_bytes(stage + Places::kBytes + warp * integers::kParameterRowBytes,
                         parameters + run * product.outputs, parameter_bytes, full);
    }
  }
}

template <class Operands, class Shape>
__device__ void load_tile(const MatmulJob& job, const Tile& tile, Shared<Shape>& shared) {
  constexpr int kCopies = Shape::kRows / kRowsAtOnce;
  const PickedRows& x = job.product.x;
  const OwnPiece own;
  const int warp = uniform(warp_id()), row_panel = kGroupWarps - 1 - warp;
  const bool has_weights = warp < Shape::kColumnPanels;
  const bool has_rows = !job.copies() && row_panel * kPanelRows < tile.rows;
  PanelPath path = weight_path<Operands>(job.product, tile, warp);
  // A copy reads its address late, so each has its own, which changes only in the next step.
  const char* sources[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) {
    const int row = std::min(own.row + i * kRowsAtOnce, tile.rows - 1);
    sources[i] = row_at(x, job.copies() ? x.picked[tile.row + row] : 0, own.byte - kPanelRowBytes);
  }
  const int rows_held = uniform(tile.rows);

#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    hopper::Barrier& full = shared.stages.acquire(tile.turn + step);
    const uint32_t stage = shared.stage_at(tile.turn + step), rows = stage + Shape::kRowsOffset;
    if (cute::elect_one_sync()) {
      full.arrive_expecting((int{has_weights} + int{has_rows}) * kPanelBytes);
      if (has_weights) {
        hopper::load_panel(stage + warp * kPanelBytes, job.weight_map, path.inner, path.outer,
                           tile.group, 0, full);
      }
      if (has_rows) {
        hopper::load_panel(rows + row_panel * kPanelBytes, job.x_map, step * hopper::kPanelColumns,
                           tile.row + row_panel * kPanelRows, 0, 0, full);
      }
    }
    path.inner += path.inner_step;
    path.outer += path.outer_step;
    if (!job.copies()) continue;

    const int size = step * kPanelRowBytes + own.byte < job.row_bytes ? kPieceBytes : 0;
#pragma unroll
    for (const char*& source : sources) {
      asm volatile("add.s64 %0, %0, %1;" : "+l"(source) : "n"(kPanelRowBytes));
    }
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      // The widths of instructions, at which alone it pays to stop.
      if ((i == 1 || (i >= kCopiesInPanel && i % kCopiesInPanel == 0)) &&
          i * kRowsAtOnce >= rows_held)
        break;
      own.copy(rows, i, sources[i], size, true);
    }
    arrive_with_copies(full);
  }
}

// Copies `bytes` of each of a step's rows, from `first_byte` on. Those from `end` on are zero.
template <int kPanels>
__device__ void copy_step(const OwnPiece& own, const PickedRows& from,
                          const int (&picks)[kCopiesInPanel], int first_row, int end,
                          int first_byte, int bytes, uint32_t target) {
  const char* sources[kCopiesInPanel];
  int sizes[kCopiesInPanel];
#pragma unroll
  for (int i = 0; i < kCopiesInPanel; ++i) {
    const int row = first_row + own.row + i * kRowsAtOnce;
    sources[i] =
        row_at(from, from.picked ? picks[i] : std::min(row, end - 1), first_byte + own.byte);
    sizes[i] = row < end ? kPieceBytes : 0;
  }
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
    for (int i = 0; i < kCopiesInPanel; ++i) {
      own.copy(target + panel * kPanelBytes, i, sources[i] + panel * kPanelRowBytes, sizes[i],
               panel * kPanelRowBytes + own.byte < bytes);
    }
  }
}

template <class Operands, class Shape>
__device__ void load_tile(const OuterProductJob& job, const Tile& tile, Shared<Shape>& shared) {
  const GroupedOuterProduct& product = job.product;
  const OwnPiece own;
  const int warp = uniform(warp_id()), left_panel = kGroupWarps - 1 - warp;
  const int32_t* picked = product.left.picked ? product.left.picked : product.right.picked;
  // A warp copies 16 rows in each step. Its lanes look up those of two steps, two steps ahead.
  const auto look_up = [&](int step) {
    const int row = (step * kCopiesInPanel + lane_id() % 8) * kRowsAtOnce + own.row;
    return picked ? picked[std::min(tile.begin + row, tile.end - 1)] : 0;
  };
  int looked_up = 0, ahead = look_up(0);

#pragma unroll 1
  for (int step = 0; step < tile.steps; ++step) {
    hopper::Barrier& full = shared.stages.acquire(tile.turn + step);
    const uint32_t right = shared.stage_at(tile.turn + step), left = right + Shape::kRowsOffset;
    const int first = tile.begin + step * kPanelRows;
    const bool is_whole = first + kPanelRows <= tile.end;
    const bool copies_right = product.right.picked || !is_whole;
    const bool copies_left = product.left.picked || !is_whole;
    const bool has_right = !copies_right && warp < Shape::kColumnPanels;
    const bool has_left = !copies_left && left_panel * kPanelRows < tile.rows;
    if (cute::elect_one_sync()) {
      full.arrive_expecting((int{has_right} + int{has_left}) * kPanelBytes);
      if (has_right) {
        hopper::load_panel(right + warp * kPanelBytes, job.right_map,
                           tile.column + warp * kPanelRows, first, 0, 0, full);
      }
      if (has_left) {
        hopper::load_panel(left + left_panel * kPanelBytes, job.left_map,
                           tile.row + left_panel * kPanelRows, first, 0, 0, full);
      }
    }
    if (step % 2 == 0) {
      looked_up = ahead;
      ahead = look_up(step + 2);
    }
    int picks[kCopiesInPanel];
#pragma unroll
    for (int i = 0; i < kCopiesInPanel; ++i) {
      picks[i] = __shfl_sync(kAllLanes, looked_up, step % 2 * kCopiesInPanel + i, kRowPieces);
    }
    if (copies_right) {
      copy_step<Shape::kColumnPanels>(own, product.right, picks, first, tile.end, 2 * tile.column,
                                      2 * (product.right_width - tile.column), right);
    }
    if (copies_left) {
      copy_step<Shape::kRows / kPanelRows>(own, product.left, picks, first, tile.end, 2 * tile.row,
                                           2 * tile.rows, left);
    }
    arrive_with_copies(full);
  }
}

template <class Operands, class Shape, class Job>
__device__ void produce(const Job& job, Shared<Shape>& shared) {
  GroupCursor<Shape> cursor;
  int number = static_cast<int>(blockIdx.x);
  uint32_t turn = 0;
  int ends_to_tell = kConsumers / Shape::kSharers;
  for (uint32_t place = 0; ends_to_tell > 0; ++place) {
    Tile& queued = shared.queue[shared.tiles.stage(place)];
    if (warp_id() == 0) {
      Tile tile = find_tile<Shape>(job, uniform(number), cursor);
      tile.turn = turn;
      turn += tile.steps;
      if (lane_id() == 0) {
        if (tile.rows > 0) number = atomicAdd(job.product.counter, 1);
        hopper::Barrier& full = shared.tiles.acquire(place);
        queued = tile;
        full.arrive();
      }
    }
    sync_warpgroup(0);
    const Tile tile = queued;
    if (tile.rows == 0) --ends_to_tell;
    if (tile.steps > 0) load_tile<Operands>(job, tile, shared);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace anynpu::ops::product
