#include "ops/moe/experts.h"

#include <algorithm>

#include "ops/moe/kernels/experts.h"
#include "ops/moe/steps.h"

namespace anynpu::ops::moe {

void sort_rows(Call& call, const Tensor& ids, const Tensor& probs, const SortedRows& sorted) {
  const int64_t rows = ids.numel(),
                experts = sorted.ends.present() ? int64_t{sorted.ends.numel()} : 0;
  auto* slots = call.scratch<int32_t>(rows);
  call.launch(with_scratch(
      call, {.keys = ints(ids), .count = rows, .dst = sorted.places.as<int32_t>(), .src = slots}));
  call.launch(DescribeRows{
      .count = std::max(rows, experts),
      .rows = rows,
      .topk = static_cast<int32_t>(int64_t{ids.shape[1]}),
      .experts = experts,
      .slots = slots,
      .ids = ints(ids),
      .probs = floats(probs),
      .tokens = sorted.tokens.as<int32_t>(),
      .row_probs = sorted.probs.as<float>(),
      .ends = sorted.ends.as<int32_t>(),
      .report = call.reporter("expert_ids must be from 0 to below {bound}, got {value}")});
}

void sum_rows(Call& call, const Tensor& rows, const Tensor& places, const Tensor& probs,
              const Tensor& out) {
  const Slots slots{.dst = places.as<int32_t>(),
                    .tokens = out.shape[0],
                    .topk = places.numel() / out.shape[0],
                    .rows = places.numel()};
  call.launch(make_combine(slots, rows, probs, out));
}

void sum_parts(Call& call, const Tensor& parts, const Tensor& places, const Tensor& out) {
  call.launch(SumParts{.count = places.numel(),
                       .part_count = parts.shape[0],
                       .parts = parts.as<float>(),
                       .places = places.as<int32_t>(),
                       .out = floats(out)});
}

}  // namespace anynpu::ops::moe
