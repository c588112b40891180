#include <algorithm>
#include <atomic>
#include <utility>

#include "ops/core/grain.h"
#include "ops/matmul/host/quantized_job.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/matmul/host/quantized.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops {

using quantized::kJobColumns;

void run_on_host(const QuantizedMatmul& product) {
  using quantized::Method;
  quantized::HostPlan plan(product);
  const bool by_tiles = plan.method == Method::kByTiles;
  const int64_t rows = product.rows, outputs = product.outputs;
  const int64_t job_rows = by_tiles ? 2 * quantized::kStripMultiple : rows;
  const int64_t row_jobs = (rows + job_rows - 1) / job_rows;
  const simd::Buffer<> x((by_tiles ? simd::padded(rows) : rows) * plan.width);
  const simd::Buffer<> run_sums(by_tiles ? 0 : rows * plan.runs);
  plan.x = x.at(0);
  plan.run_sums = run_sums.at(0);

  const auto stage = ANYNPU_SIMD_SELECT(products::stage);
  const int64_t step = by_tiles ? quantized::kStripMultiple : rows;
  parallel_for((rows + step - 1) / step, grain(step * plan.width), [&](int64_t begin, int64_t end) {
    stage(product, plan, begin * step, std::min(end * step, rows));
  });

  // Along the outputs, memory is read fastest in long pieces, so each thread has one range of them.
  // Else it takes the next job, since a thread may be held up.
  constexpr int64_t kMostColumns = 4096;
  const auto multiply = ANYNPU_SIMD_SELECT(products::multiply);
  const int64_t column_jobs = (outputs + kJobColumns - 1) / kJobColumns;
  const int64_t jobs = row_jobs * column_jobs;
  std::atomic<int64_t> next = 0;
  parallel_for(jobs, grain(kJobColumns * plan.width * rows), [&](int64_t begin, int64_t end) {
    if (plan.method == Method::kAlongOutputs) {
      const int64_t last = std::min(end * kJobColumns, outputs);
      for (int64_t first = begin * kJobColumns; first < last; first += kMostColumns)
        multiply(product, plan, {0, rows, first, std::min(kMostColumns, last - first)});
      return;
    }
    for (int64_t job = next++; job < jobs; job = next++) {
      const int64_t row = job / column_jobs * job_rows, column = job % column_jobs * kJobColumns;
      multiply(
          product, plan,
          {row, std::min(job_rows, rows - row), column, std::min(kJobColumns, outputs - column)});
    }
  });
}

void run_on_host(const ExpandColumns& expand) {
  const auto run = ANYNPU_SIMD_SELECT(products::expand_columns);
  parallel_for((expand.count + kJobColumns - 1) / kJobColumns,
               grain(kJobColumns * expand.product.inputs), [&](int64_t begin, int64_t end) {
                 for (int64_t first = begin * kJobColumns; first < end * kJobColumns;
                      first += kJobColumns)
                   run(expand, first, std::min(kJobColumns, expand.count - first));
               });
}

}  // namespace anynpu::ops
