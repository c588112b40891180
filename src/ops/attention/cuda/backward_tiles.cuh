#pragma once

#include <numbers>

#include "ops/attention/backward.h"
#include "ops/attention/cuda/softmax.cuh"
#include "ops/attention/cuda/tiles.cuh"

// Each gradient is summed by one block, in one order, so the scores are computed twice. In the
// first pass a block keeps 128 queries, and keys stream by. In the second, kByKeys, it is the other
// way round. Either way the kept tokens are the rows of the scores' tiles, and the others the
// columns.
namespace anynpu::ops::attention::backward {

inline constexpr int kStages = 3;
inline constexpr int kColumns = kTermColumns;

// Queries come with the output's gradient, and keys with the values.
struct Parameters {
  CUtensorMap rows[2], columns[2];
  AttentionBackward attention;
};

// A weight is exp2((score - max) * log2(e) + shift).
struct __align__(16) QueryNumbers {
  float max = 0, shift = 0;
  float delta = 0;  // The sum of the output times its gradient.

  __device__ float weight_of(float score) const {
    return fast_exp2(fmaf(score - max, std::numbers::log2e_v<float>, shift));
  }
};

template <int kSize>
struct Shared {
  hopper::SharedTile<kRows, kSize> rows[2];
  hopper::SharedTile<kColumns, kSize> columns[kStages][2];
  QueryNumbers numbers[kStages][kColumns];
  BiasTile bias[kConsumers * hopper::kGroupWarps];
  hopper::Ring<kStages> steps;
  hopper::Barrier rows_are_in, ragged;
};

// A segment as one pass sees it: row i meets column j if `low <= j - i <= high`.
template <bool kByKeys>
struct Sides {
  int heads;  // Of the rows.
  int first_row, rows, first_column, columns;
  int low, high;

  constexpr Sides(const AttentionForward& attention, const AttentionForward::Segment& segment)
      : heads(kByKeys ? attention.key.heads : attention.query.heads),
        first_row(kByKeys ? segment.first_key : segment.first_row),
        rows(kByKeys ? segment.keys : segment.rows),
        first_column(kByKeys ? segment.first_row : segment.first_key),
        columns(kByKeys ? segment.rows : segment.keys),
        low(kByKeys ? -segment.high : segment.low),
        high(kByKeys ? -segment.low : segment.high) {}
};

template <bool kByKeys>
constexpr int jobs_in(const AttentionForward& attention, const AttentionForward::Segment& segment) {
  const Sides<kByKeys> sides(attention, segment);
  return segment.items * sides.heads * tiles_in(sides.rows, kRows);
}

// A block's rows. It steps through their columns, once for each query head that it serves.
template <bool kByKeys>
struct Job {
  // A few heads at a time share the L2 cache. Among them, the longest jobs of a causal mask go
  // first.
  __device__ explicit Job(const AttentionForward& attention) {
    constexpr int kSection = 8;
    int index = static_cast<int>(blockIdx.x);
    for (segment = 0; index >= jobs_in<kByKeys>(attention, attention.segments[segment]);
         ++segment) {
      index -= jobs_in<kByKeys>(attention, attention.segments[segment]);
    }
    const AttentionForward::Segment& own = attention.segments[segment];
    const Sides<kByKeys> sides(attention, own);
    const int tiles = tiles_in(sides.rows, kRows), first = index / (kSection * tiles) * kSection;
    const int width = std::min(int{kSection}, own.items * sides.heads - first);
    index -= first * tiles;
    item = own.first_item + (first + index % width) / sides.heads;
    head = (first + index % width) % sides.heads;
    row = (kByKeys ? index / width : tiles - 1 - index / width) * kRows;
    begin = std::max(row + sides.low, 0) / 16 * 16;
    end = std::min(row + kRows + sides.high, sides.columns);

    const int group = attention.query.heads / attention.key.heads;
    column_head = kByKeys ? head * group : head / group;
    steps = tiles_in(end - begin, kColumns) * (kByKeys ? group : 1);
    column = begin;
  }

  __device__ void advance() {
    column += kColumns;
    if (!kByKeys || column < end) return;
    column = begin;
    ++column_head;
  }

  __device__ int query_head() const { return kByKeys ? column_head : head; }

  // In the statistics, for a query of the segment.
  __device__ int64_t place_of(const AttentionForward& attention, int query) const {
    return (int64_t{item} * attention.query.heads + query_head()) * attention.query.tokens +
           attention.segments[segment].first_row + query;
  }

  int segment, item, head, row;
  int begin, end, steps;
  int column, column_head;  // Of the current step.
};

__device__ inline QueryNumbers numbers_at(const AttentionForward& attention, int64_t place,
                                          float delta) {
  return {attention.max[place], -__log2f(attention.sum[place]), delta};
}

// By one warp.
template <bool kByKeys, int kSize>
__device__ void load_job(const Parameters& parameters, Shared<kSize>& shared) {
  const AttentionForward& attention = parameters.attention.forward;
  Job<kByKeys> job(attention);
  const Sides<kByKeys> sides(attention, attention.segments[job.segment]);
  const bool leads = lane_id() == 0;
  for (int i = 0; i < 2 && leads; ++i) {
    shared.rows[i].load(parameters.rows[i], sides.first_row + job.row, job.head, job.item,
                        shared.rows_are_in);
  }
#pragma unroll 1
  for (uint32_t turn = 0, ragged_turn = 0; turn < job.steps; ++turn, job.advance()) {
    hopper::Barrier& full = shared.steps.acquire(turn);
    auto& tiles = shared.columns[shared.steps.stage(turn)];
    // Tokens after the segment get a weight of 0, which would not silence a NaN among them.
    const int count = sides.columns - job.column;
    const bool ragged = count < kColumns;
    for (int i = 0; i < 2 && leads; ++i) {
      tiles[i].load(parameters.columns[i], sides.first_column + job.column, job.column_head,
                    job.item, ragged ? shared.ragged : full);
    }
    if constexpr (kByKeys) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = half * kWarpSize + lane_id();
        const int64_t place = job.place_of(attention, job.column + own);
        shared.numbers[shared.steps.stage(turn)][own] =
            own < count ? numbers_at(attention, place, parameters.attention.delta[place])
                        : QueryNumbers();
      }
    }
    if (ragged) {
      shared.ragged.wait(ragged_turn++ % 2);
      for (auto& tile : tiles) tile.clear_from(count);
    }
    __syncwarp();
    for (int i = ragged ? 0 : 2; i < 3 && leads; ++i) full.arrive();
  }
}

}  // namespace anynpu::ops::attention::backward
