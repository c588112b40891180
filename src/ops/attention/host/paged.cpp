#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>
#include <vector>

#include "ops/attention/host/paged_job.h"
#include "ops/core/grain.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/attention/host/paged.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops {
namespace {

using attention::PagedJob;

int64_t checked_keys(const PagedAttention& attention, int64_t sequence) {
  const int64_t number = attention.first_sequence + sequence;
  const int64_t room = attention.sequences[sequence].keys;
  const int64_t keys = attention.lengths != nullptr ? attention.lengths[number] : room;
  if (keys >= 0 && keys <= room) return keys;
  attention.report_length(keys, room);
  return 0;
}

// Whether they all exist.
bool check_blocks(const PagedAttention& attention, int64_t sequence, int64_t keys) {
  const int64_t first = (attention.first_sequence + sequence) * attention.table_stride;
  for (int64_t column = 0; column * attention.block_size < keys; ++column) {
    const int32_t block = attention.table[first + column];
    if (block >= 0 && block < attention.blocks) continue;
    attention.report_block(block, attention.blocks);
    return false;
  }
  return true;
}

// A job with few rows takes several heads, which are neighbours in most caches.
std::vector<PagedJob> whole_jobs(const PagedAttention& attention) {
  constexpr int64_t kJobHeads = 8;
  const int64_t group = attention.query.heads / attention.kv_heads;
  std::vector<PagedJob> jobs;
  for (int64_t sequence = 0; sequence < attention.sequence_count; ++sequence) {
    const int64_t keys = checked_keys(attention, sequence);
    const int64_t tokens = attention.sequences[sequence].rows, rows = tokens * group;
    const int64_t heads = rows <= attention::kFewRows ? kJobHeads : 1;
    PagedJob job{.sequence = sequence,
                 .shift = attention.band_ends_at_last_key ? keys - tokens : 0,
                 .all_blocks_exist = check_blocks(attention, sequence, keys)};
    for (job.first_head = 0; job.first_head < attention.kv_heads; job.first_head += heads) {
      job.heads = std::min(heads, attention.kv_heads - job.first_head);
      for (job.first_row = 0; job.first_row < rows; job.first_row += attention::kJobRows) {
        job.rows = std::min(attention::kJobRows, rows - job.first_row);
        const int64_t first = job.first_row / group, last = (job.first_row + job.rows - 1) / group;
        job.first_key = std::clamp<int64_t>(first + job.shift + attention.low, 0, keys);
        job.end_key = std::clamp(last + job.shift + attention.high + 1, job.first_key, keys);
        jobs.push_back(job);
      }
    }
  }
  return jobs;
}

int64_t work_of(const PagedJob& job) {
  return job.heads * (job.end_key - job.first_key) * std::max<int64_t>(job.rows, 4);
}

// Splits the jobs that have a large share of the work. The parts do not depend on the number of
// threads, so neither do the results. Returns how many floats they leave.
int64_t split_jobs(std::vector<PagedJob>& jobs, int64_t work, int64_t result_width) {
  constexpr int64_t kJobs = 128, kLeastKeys = 256, kLeastKeysPerRow = 8;
  std::vector<PagedJob> parts;
  int64_t floats = 0;
  for (PagedJob job : jobs) {
    const int64_t first = job.first_key, keys = job.end_key - first;
    const int64_t most = keys / std::max(kLeastKeys, job.rows * kLeastKeysPerRow);
    job.parts = std::max<int64_t>(std::min(work_of(job) / (work / kJobs + 1), most), 1);
    for (job.part = 0; job.part < job.parts; ++job.part) {
      job.first_key = first + simd::padded(keys * job.part / job.parts);
      job.end_key = first + std::min(simd::padded(keys * (job.part + 1) / job.parts), keys);
      job.results = floats;
      if (job.parts > 1) floats += job.heads * job.rows * result_width;
      parts.push_back(job);
    }
  }
  jobs = std::move(parts);
  return floats;
}

}  // namespace

void run_on_host(const PagedAttention& attention) {
  std::vector<PagedJob> jobs = whole_jobs(attention);
  if (jobs.empty()) return;
  int64_t work = 0, rows = 0;
  for (const PagedJob& job : jobs) {
    work += work_of(job);
    rows = std::max(rows, job.has_few_rows() ? job.heads * job.rows : attention::kJobRows);
  }
  const attention::PagedWidths width(attention);
  const simd::Buffer<> parts(split_jobs(jobs, work, width.result));
  std::vector<std::atomic<int64_t>> done(jobs.size());
  const auto attend = ANYNPU_SIMD_SELECT(pages::attend);
  const auto finish = ANYNPU_SIMD_SELECT(pages::finish);

  // Jobs differ in length, so each thread takes the next one and not those of its range.
  std::atomic<size_t> next = 0;
  const int64_t job_bytes = work / std::ssize(jobs) * (width.key + width.value);
  parallel_for(std::ssize(jobs), grain(job_bytes), [&](int64_t /*begin*/, int64_t /*end*/) {
    const attention::PagedWorkspace space(attention, rows);
    for (size_t i = next++; i < jobs.size(); i = next++) {
      const size_t first = i - jobs[i].part;
      const auto results = [&](const PagedJob& job) {
        return job.parts > 1 ? parts.at(job.results) : space.results.at(0);
      };
      attend(attention, jobs[i], space, results(jobs[i]));
      if (++done[first] == jobs[i].parts) finish(attention, jobs[first], results(jobs[first]));
    }
  });
}

}  // namespace anynpu::ops
