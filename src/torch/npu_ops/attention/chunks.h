#pragma once

#include <algorithm>
#include <vector>

#include "torch/npu_ops/attention/core.h"
#include "torch/npu_ops/core/op.h"

namespace anynpu::backend::attention {

// Runs of `count` queries whose scratch memory, at `each` values a query, stays within a bound.
inline std::vector<Range> chunks(const Op& op, int64_t count, int64_t each) {
  const int64_t budget = op.on_host() ? 1 << 21 : 1 << 26;
  const int64_t step = std::max<int64_t>(budget / std::max<int64_t>(each, 1), 1);
  std::vector<Range> all;
  for (int64_t begin = 0; begin < count; begin += step)
    all.push_back({begin, std::min(step, count - begin)});
  return all;
}

inline Tensor part_of(const Tensor& tensor, int64_t axis, Range range) {
  return tensor.narrow(axis, range.begin, range.size);
}

}  // namespace anynpu::backend::attention
