#pragma once

#include <algorithm>

#include "ops/attention/cuda/terms.cuh"
#include "ops/core/wgmma.cuh"

// How the Hopper kernel divides attention into jobs, and what a block keeps in shared memory.
namespace anynpu::ops::attention {

// A block is one warpgroup that loads, and two consumers of 64 rows each.
inline constexpr int kConsumers = 2;
inline constexpr int kRows = kConsumers * hopper::kGroupRows;
inline constexpr int kThreads = (kConsumers + 1) * hopper::kGroupThreads;
inline constexpr int kProducerRegisters = 40;
inline constexpr int kConsumerRegisters = 232;

// Heads are padded with zeros to kSize and kValueSize. kStages tiles of kKeys keys are in flight.
template <int size, int value_size, int keys, int stages, bool has_terms = false>
struct Tiling {
  static constexpr bool kHasTerms = has_terms;
  static_assert(!has_terms || keys == kTermColumns);
  static constexpr int kSize = size;
  static constexpr int kValueSize = value_size;
  static constexpr int kKeys = keys;
  static constexpr int kStages = stages;
  // Where they fit, that spares shared memory many reads, and frees it for the next job.
  static constexpr bool kQueryInRegisters = size <= 128;
};

// One tile of rows of one head, with the tiles of keys that it sees. Those are taken last to first.
struct Job {
  int segment;
  int item;
  int head;
  int row;    // The first, counted from the segment's start.
  int key;    // Likewise, the first of the last tile.
  int steps;  // The number of key tiles; 0 when no jobs are left.
};

struct Parameters {
  CUtensorMap query, key, value;
  AttentionForward attention;
  int jobs;
  int cached_keys;  // How many keys, with their values, the L2 cache keeps.
};

template <class Shape>
struct Shared {
  hopper::SharedTile<kRows, Shape::kSize> query;
  hopper::SharedTile<Shape::kKeys, Shape::kSize> key[Shape::kStages];
  hopper::SharedTile<Shape::kKeys, Shape::kValueSize> value[Shape::kStages];
  BiasTile bias[Shape::kHasTerms ? kConsumers * hopper::kGroupWarps : 1];
  Job job;  // It travels with its query.
  hopper::Ring<1> queries;
  hopper::Ring<Shape::kStages> keys, values;
  hopper::Barrier ragged_value;
};

constexpr int tiles_in(int count, int tile) { return (count + tile - 1) / tile; }

constexpr int jobs_in(const AttentionForward::Segment& segment, int heads) {
  return segment.items * heads * tiles_in(segment.rows, kRows);
}

// Numbers the jobs. Within a segment, heads go in sections whose keys fit in the L2 cache. Within
// a section the last rows go first, since under a causal mask they take longest.
template <class Shape>
class Schedule {
 public:
  // `index` must not decrease from call to call.
  __device__ Job job(const Parameters& parameters, int index) {
    if (index >= parameters.jobs) return {};
    const AttentionForward& attention = parameters.attention;
    const int heads = attention.query.heads;
    while (index >= first_ + jobs_in(attention.segments[segment_], heads)) {
      first_ += jobs_in(attention.segments[segment_++], heads);
    }
    const AttentionForward::Segment& segment = attention.segments[segment_];
    index -= first_;

    const int tiles = tiles_in(segment.rows, kRows);
    const int kv_heads = segment.items * attention.key.heads;
    const int sections = tiles_in(kv_heads, std::max(parameters.cached_keys / segment.keys, 1));
    const int section = tiles_in(kv_heads, sections) * (heads / attention.key.heads);
    const int first_head = index / (section * tiles) * section;
    const int width = std::min(section, segment.items * heads - first_head);
    index -= first_head * tiles;

    const int head = first_head + index % width;
    const int row = (tiles - 1 - index / width) * kRows;
    // Terms are quickest to read at multiples of 16, and a tile must lie in one block of a cache.
    int begin = std::max(row + segment.low, 0);
    if (Shape::kHasTerms) begin -= begin % 16;
    if (attention.table != nullptr) begin -= (segment.first_key + begin) % Shape::kKeys;
    const int end = std::min(row + kRows + segment.high, segment.keys);
    const int steps = tiles_in(end - begin, Shape::kKeys);
    return {.segment = segment_,
            .item = segment.first_item + head / heads,
            .head = head % heads,
            .row = row,
            .key = begin + (steps - 1) * Shape::kKeys,
            .steps = steps};
  }

 private:
  int segment_ = 0;
  int first_ = 0;  // The index of that segment's first job.
};

// For copies of `rows` tokens of one head.
inline CUtensorMap map_of(const AttentionForward::Heads& heads, int items, int rows) {
  return hopper::panel_map(heads.data, {heads.size, heads.tokens, heads.heads, items},
                           {heads.token_stride, heads.head_stride, heads.item_stride}, rows);
}

// Waits for a turn's job and query. By a whole warp.
template <class Shape>
__device__ Job await_job(Shared<Shape>& shared, uint32_t turn) {
  shared.queries.await(turn);
  const Job job = shared.job;
  return {uniform(job.segment), uniform(job.item), uniform(job.head),
          uniform(job.row),     uniform(job.key),  uniform(job.steps)};
}

}  // namespace anynpu::ops::attention
