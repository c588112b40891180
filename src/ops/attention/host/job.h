#pragma once

#include <cstdint>

#include "ops/attention/forward.h"
#include "ops/simd/buffer.h"

namespace anynpu::ops::attention {

inline constexpr int64_t kJobRows = 192;  // Whole strips on every SIMD target.
inline constexpr int64_t kBlockKeys = 64;
inline constexpr int64_t kGroup =
    4;  // The keys, or columns of values, that a product takes at once.

// Up to kJobRows rows of one head. `item` and `row` count from the segment's start.
struct HostJob {
  const AttentionForward::Segment* segment;
  int64_t item, head, row, rows;
};

// One thread's float32 copies, which stay in its cache.
class Workspace {
 public:
  explicit Workspace(const AttentionForward& attention)
      : value_size((attention.value.size + kGroup - 1) / kGroup * kGroup),
        queries(kJobRows * attention.key.size),
        outputs(kJobRows * value_size),
        keys(kBlockKeys * attention.key.size),
        values(kBlockKeys * value_size),
        scores(kBlockKeys * kJobRows),
        max(kJobRows),
        sum(kJobRows) {}

  int64_t value_size;
  simd::Buffer<> queries, outputs, keys, values, scores, max, sum;
};

}  // namespace anynpu::ops::attention
