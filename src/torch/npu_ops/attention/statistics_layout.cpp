#include "torch/npu_ops/attention/statistics_layout.h"

#include <ATen/ops/arange.h>

namespace anynpu::backend::attention {

StatisticsLayout::StatisticsLayout(const Problem& problem, bool packed, bool token_major)
    : packed_(packed) {
  if (!packed || token_major) return;

  // One [N, Sq] block for each sequence, and one for any tokens after the last.
  const int64_t heads = problem.query.size(1), tokens = problem.query.size(2);
  std::vector<int64_t> table(2 * tokens);
  const auto add_block = [&](Range rows) {
    for (int64_t i = 0; i < rows.size; ++i) {
      table[rows.begin + i] = rows.begin * heads + i;
      table[tokens + rows.begin + i] = rows.size;
    }
  };
  for (const Sequence& sequence : problem.sequences) add_block(sequence.rows);
  const int64_t end = problem.sequences.back().rows.end();
  add_block({end, tokens - end});
  const at::Tensor both = upload(table, at::kLong, problem.query).view({2, tokens});
  places_ = both[0].addcmul(at::arange(heads, both.options()).unsqueeze(1), both[1]).flatten();
}

at::Tensor StatisticsLayout::write(const at::Tensor& statistic) const {
  at::Tensor values = packed_ ? statistic[0].t() : statistic;
  if (places_.defined())
    values = values.new_empty(places_.sizes()).index_copy_(0, places_, statistic.flatten());
  at::DimVector sizes(values.sizes());
  sizes.push_back(kCopies);
  return values.new_empty(sizes).copy_(values.unsqueeze(-1));
}

at::Tensor StatisticsLayout::read(const at::Tensor& tensor) const {
  const at::Tensor values = tensor.select(-1, 0);
  if (!places_.defined()) return packed_ ? values.t().unsqueeze(0) : values;
  return values.flatten().index_select(0, places_).view({1, tensor.size(1), tensor.size(0)});
}

}  // namespace anynpu::backend::attention
