#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>
#include <vector>

#include "ops/attention/host/job.h"
#include "ops/core/dispatch.h"
#include "ops/core/grain.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/attention/host/forward.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops {
namespace {

// Within a head the last rows go first, since under a causal mask they take longest.
std::vector<attention::HostJob> jobs_of(const AttentionForward& forward) {
  using attention::kJobRows;
  std::vector<attention::HostJob> jobs;
  for (const auto& segment : std::span(forward.segments).first(forward.segment_count)) {
    for (int64_t item = 0; item < segment.items; ++item) {
      for (int64_t head = 0; head < forward.query.heads; ++head) {
        for (int64_t row = (segment.rows - 1) / kJobRows * kJobRows; row >= 0; row -= kJobRows) {
          jobs.push_back({&segment, item, head, row, std::min(kJobRows, segment.rows - row)});
        }
      }
    }
  }
  return jobs;
}

}  // namespace

void run_on_host(const AttentionForward& forward) {
  const std::vector<attention::HostJob> jobs = jobs_of(forward);
  const auto run =
      dispatch_float(forward.dtype, []<class T> { return ANYNPU_SIMD_SELECT(attend<T>); });
  const int64_t job_bytes =
      int64_t{forward.segments[0].keys} * (forward.key.size + forward.value.size) * 4;
  // Jobs differ in length, so each thread takes the next one and not those of its range.
  std::atomic<size_t> next = 0;
  parallel_for(std::ssize(jobs), grain(job_bytes), [&](int64_t /*begin*/, int64_t /*end*/) {
    const attention::Workspace space(forward);
    for (size_t i = next++; i < jobs.size(); i = next++) run(forward, jobs[i], space);
  });
}

}  // namespace anynpu::ops
