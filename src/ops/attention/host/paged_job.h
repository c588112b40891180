#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "ops/attention/host/job.h"
#include "ops/attention/paged.h"

namespace anynpu::ops::attention {

// Up to so many rows share a key head in a job whose vectors run along the channels.
inline constexpr int64_t kFewRows = 12;

// Some keys of one sequence, for some of its key heads. The query heads that share a key head count
// as more rows: row r is token r / group of the sequence, and query head r % group of the group.
struct PagedJob {
  int64_t sequence = 0;  // Among those of the launch.
  int64_t shift = 0;     // Of the band.
  bool all_blocks_exist = true;
  int64_t first_head = 0, heads = 0;
  int64_t first_row = 0, rows = 0;
  int64_t first_key = 0, end_key = 0;

  // The jobs that differ only in their keys follow each other, and so do their results.
  int64_t part = 0, parts = 1;
  int64_t results = 0;  // Where they start, if there are several parts.

  bool has_few_rows() const { return rows <= kFewRows; }
};

// The floats of a line, with padding. A row's result is its unnormalised output, then its maximum
// score and its sum.
struct PagedWidths {
  explicit PagedWidths(const PagedAttention& attention)
      : key(simd::padded(attention.query.size)),
        value(simd::padded(attention.value.size)),
        result(value + simd::padded(2)) {}

  int64_t key, value, result;
};

// One thread's float32 copies, for jobs of up to `rows` rows in all.
struct PagedWorkspace {
  PagedWorkspace(const PagedAttention& attention, int64_t rows)
      : width(attention),
        queries(rows * width.key),
        outputs(rows * width.value),
        results(rows * width.result),
        keys(kBlockKeys * width.key),
        values(kBlockKeys * width.value),
        scales(std::max(width.key, width.value)),
        offsets(std::max(width.key, width.value)),
        scores(kBlockKeys * kJobRows),
        max(rows),
        sum(rows) {
    std::fill_n(keys.at(0), kBlockKeys * width.key, 0.0F);
    std::fill_n(values.at(0), kBlockKeys * width.value, 0.0F);
  }

  PagedWidths width;
  simd::Buffer<> queries, outputs, results, keys, values, scales, offsets, scores, max, sum;
};

// Where some consecutive keys of a sequence are.
struct KeyPlaces {
  KeyPlaces(const PagedAttention& attention, const PagedJob& job, int64_t first_key, int64_t most)
      : first(first_key), count(std::clamp<int64_t>(job.end_key - first_key, 0, most)) {
    const int32_t* table =
        attention.table + (attention.first_sequence + job.sequence) * attention.table_stride;
    int64_t column = first / attention.block_size, token = first % attention.block_size;
    for (int64_t i = 0; i < count; ++i) {
      const bool exists = table[column] >= 0 && table[column] < attention.blocks;
      blocks[i] = exists ? table[column] : -1;
      tokens[i] = static_cast<int32_t>(token);
      if (++token < attention.block_size) continue;
      ++column;
      token = 0;
    }
  }

  // In elements, for a block that exists.
  int64_t offset(const PagedAttention::Cache& cache, int64_t head, int64_t i) const {
    return blocks[i] * cache.block_stride + head * cache.head_stride +
           tokens[i] * cache.token_stride;
  }

  int64_t first, count;
  std::array<int32_t, kBlockKeys> blocks{}, tokens{};
};

}  // namespace anynpu::ops::attention
