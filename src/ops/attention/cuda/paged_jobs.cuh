#pragma once

#include <cfloat>
#include <numbers>

#include "ops/attention/cuda/softmax.cuh"
#include "ops/attention/paged_parts.h"

// How paged attention is divided among blocks, and how the parts of a softmax meet again.
namespace anynpu::ops::paged {

inline constexpr int kSliceKeys = 16;
inline constexpr int kChannelStep = 64;

// A block's warps each take 16 rows, every key_warps-th 16 keys of a tile, and some of the values'
// columns. Shared memory holds the rows' queries, `stages` tiles of keys and values, and for an
// 8-bit cache each channel's scale and offset.
struct Shape {
  int row_warps, key_warps, value_warps;
  int keys;  // In a tile.
  int stages;
  int depth;                     // Of the scores' products: a multiple of kChannelStep.
  int key_stride, value_stride;  // In bytes, as are the next. Queries lie as keys do.
  int value_offset;              // In a stage; 0 if the values are the keys' first channels.
  int stage_bytes;

  constexpr int rows() const { return row_warps * kWarpRows; }
  constexpr int tiles_end() const { return rows() * key_stride + stages * stage_bytes; }
  constexpr int warps() const { return row_warps * key_warps * value_warps; }
};

struct Parameters {
  PagedAttention attention;
  Shape shape;
  int group;                                      // The query heads that share a key's.
  int first_job[PagedAttention::kMaxSequences];   // INT_MAX after the last sequence.
  int first_part[PagedAttention::kMaxSequences];  // In rows of `parts`.
};

// The heads that share keys are stacked: a sequence has `rows * group` rows for each head of its
// keys. A job is a tile of those, and one part of the keys.
struct Job {
  __device__ explicit Job(const Parameters& parameters) {
    const PagedAttention& attention = parameters.attention;
    int index = 0;
    for (int step = PagedAttention::kMaxSequences / 2; step > 0; step /= 2) {
      if (parameters.first_job[index + step] <= static_cast<int>(blockIdx.x)) index += step;
    }
    sequence = attention.sequences[index];
    number = attention.first_sequence + index;
    group = parameters.group;
    parts = parts_of(attention, sequence);

    const int within = static_cast<int>(blockIdx.x) - parameters.first_job[index];
    const int all_rows = sequence.rows * group;
    kv_head = within % attention.kv_heads;
    part = within / attention.kv_heads % parts;
    row = within / attention.kv_heads / parts * parameters.shape.rows();
    rows = min(parameters.shape.rows(), all_rows - row);
    first_part = parameters.first_part[index] + (int64_t{kv_head} * all_rows + row) * parts;
  }

  // Of one of the job's rows.
  __device__ int token_of(int own) const { return (row + own) / group; }
  __device__ int head_of(int own) const { return kv_head * group + (row + own) % group; }

  template <class T>
  __device__ T* row_in(const AttentionForward::Heads& heads, int own) const {
    return static_cast<T*>(heads.data) + sequence.item * heads.item_stride +
           head_of(own) * heads.head_stride +
           (sequence.first_row + token_of(own)) * heads.token_stride;
  }

  PagedAttention::Sequence sequence;
  int number;  // The sequence's.
  int group, kv_head;
  int row, rows;
  int part, parts;
  int64_t first_part;  // Each row has `parts` places from here on.
};

// Four columns of a softmax over some keys, before the division by `sum`.
struct Partial {
  float4 out{};
  float max = -INFINITY;
  float sum = 0;

  static __device__ Partial read(const float* part, int column, int size) {
    const float2 statistics = *reinterpret_cast<const float2*>(part + size);
    return {*reinterpret_cast<const float4*>(part + column), statistics.x, statistics.y};
  }

  __device__ void write(float* part, int column, int size) const {
    *reinterpret_cast<float4*>(part + column) = out;
    if (column == 0) *reinterpret_cast<float2*>(part + size) = {max, sum};
  }

  __device__ void add(const Partial& other) {
    const float top = attention::max_or_nan(max, other.max), base = top == -INFINITY ? 0 : top;
    const float own = attention::fast_exp2((max - base) * std::numbers::log2e_v<float>);
    const float its = attention::fast_exp2((other.max - base) * std::numbers::log2e_v<float>);
    const auto mixed = [&](float a, float b) { return fmaf(a, own, b * its); };
    *this = {{mixed(out.x, other.out.x), mixed(out.y, other.out.y), mixed(out.z, other.out.z),
              mixed(out.w, other.out.w)},
             top,
             mixed(sum, other.sum)};
  }

  __device__ Partial of_lane(int distance) const {
    const auto its = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    return {{its(out.x), its(out.y), its(out.z), its(out.w)}, its(max), its(sum)};
  }

  template <class T>
  __device__ void finish(const PagedAttention& attention, const Job& job, int row,
                         int column) const {
    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    *reinterpret_cast<uint2*>(job.row_in<T>(attention.out, row) + column) = {
        rounded_pair<T>(out.x * factor, out.y * factor),
        rounded_pair<T>(out.z * factor, out.w * factor)};
    if (column != 0 || attention.max == nullptr) return;
    const int64_t head = int64_t{job.sequence.item} * attention.query.heads + job.head_of(row);
    const int64_t place =
        head * attention.query.tokens + job.sequence.first_row + job.token_of(row);
    attention.max[place] = sum == 0 ? -FLT_MAX : max;
    attention.sum[place] = sum == 0 ? FLT_MAX : sum;
  }
};

// Sums the `count` parts of each row, and calls `store(row, column, total)`. This warp is number
// `warp` of the `warps` that share the work.
template <class Store>
__device__ void merge_parts(const PagedAttention& attention, const float* parts, int rows,
                            int count, int warp, int warps, const Store& store) {
  constexpr int kMostWays = 8;
  const int size = attention.value.size, stride = part_floats(attention);
  // A warp's lanes divide the parts only if there are too few columns for all warps.
  const int spare = warps * kWarpSize * 4 / (rows * size);
  const int ways = 1 << (31 - __clz(max(min(min(count, spare), kMostWays), 1))),
            lanes = kWarpSize / ways;
  const int way = lane_id() / lanes, slabs = (size / 4 + lanes - 1) / lanes;
  for (int item = warp; item < rows * slabs; item += warps) {
    const int row = item / slabs, column = (item % slabs * lanes + lane_id() % lanes) * 4;
    const float* own = parts + int64_t{row} * count * stride;
    Partial total;
#pragma unroll 4
    for (int part = way; part < count; part += ways) {
      total.add(Partial::read(own + part * stride, min(column, size - 4), size));
    }
    for (int distance = lanes; distance < kWarpSize; distance *= 2) {
      total.add(total.of_lane(distance));
    }
    if (way == 0 && column < size) store(row, column, total);
  }
}

}  // namespace anynpu::ops::paged
