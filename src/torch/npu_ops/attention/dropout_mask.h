#pragma once

#include "torch/graph/random_state.h"
#include "torch/npu_ops/core/op.h"

namespace anynpu::backend::attention {

// A bit for each of `count` scores. The state may be one that is drawn at each replay of a graph.
Tensor attention_mask(Op& op, const Tensor& query, int64_t count, double keep_prob,
                      RandomState state);

}  // namespace anynpu::backend::attention
