#include "ops/attention/paged_parts.h"

#include <algorithm>
#include <span>

namespace anynpu::ops {

int64_t plan_parts(PagedAttention& attention) {
  // Little work is spread over the jobs that a large GPU runs at once. More is cut finer, so that
  // the last jobs end together, but not so fine that starting one costs much.
  constexpr int64_t kJobsAtOnce = 256, kTurns = 4, kLeastKeys = 64, kAmpleKeys = 1024;
  constexpr int64_t kWarpRows = 16, kJobRows = 64;
  const auto sequences = std::span(attention.sequences).first(attention.sequence_count);
  const int64_t group = attention.query.heads / attention.kv_heads;
  int64_t work = 0, longest = 0, tallest = kWarpRows;
  for (const PagedAttention::Sequence& sequence : sequences) {
    const int64_t rows = sequence.rows * group;
    work += (rows + kJobRows - 1) / kJobRows * attention.kv_heads * sequence.keys;
    longest = std::max<int64_t>(longest, sequence.keys);
    tallest = std::max(tallest, std::min(rows, kJobRows));
  }
  const int64_t spread = work / (tallest > kWarpRows ? kJobsAtOnce / 2 : kJobsAtOnce);
  const int64_t keys = std::max(spread / kTurns, std::min(spread, kAmpleKeys));
  attention.part_keys = static_cast<int32_t>(std::max(std::min(keys, longest), kLeastKeys));
  int64_t rows = 0;
  for (const PagedAttention::Sequence& sequence : sequences) {
    if (const int64_t parts = paged::parts_of(attention, sequence); parts > 1) {
      rows += parts * sequence.rows * attention.query.heads;
    }
  }
  return rows * paged::part_floats(attention);
}

}  // namespace anynpu::ops
