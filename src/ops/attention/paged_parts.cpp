#include "ops/attention/paged_parts.h"

#include <algorithm>
#include <span>

namespace anynpu::ops {

int64_t plan_parts(PagedAttention& attention) {
  // Enough jobs to keep a large GPU evenly busy, but none so short that starting it costs most.
  constexpr int64_t kWarpJobs = 2048, kWarpRows = 16, kJobRows = 64;
  constexpr int64_t kLeastKeys = 128, kLeastKeysPerRow = 4;
  const auto sequences = std::span(attention.sequences).first(attention.sequence_count);
  const int64_t group = attention.query.heads / attention.kv_heads;
  int64_t work = 0, longest = 0, tallest = kWarpRows;
  for (const PagedAttention::Sequence& sequence : sequences) {
    const int64_t rows = sequence.rows * group;
    work += (rows + kJobRows - 1) / kJobRows * attention.kv_heads * sequence.keys;
    longest = std::max<int64_t>(longest, sequence.keys);
    tallest = std::max(tallest, std::min(rows, kJobRows));
  }
  const int64_t jobs = kWarpJobs * kWarpRows / tallest;
  const int64_t keys =
      std::max({std::min(work / jobs, longest), kLeastKeys, tallest * kLeastKeysPerRow});
  attention.part_keys = static_cast<int32_t>((keys + paged::kPartAlignment - 1) /
                                             paged::kPartAlignment * paged::kPartAlignment);
  int64_t rows = 0;
  for (const PagedAttention::Sequence& sequence : sequences) {
    if (const int64_t parts = paged::parts_of(attention, sequence); parts > 1) {
      rows += parts * sequence.rows * attention.query.heads;
    }
  }
  return rows * paged::part_floats(attention);
}

}  // namespace anynpu::ops
