#pragma once

#include "ops/attention/dropout_bits.h"
#include "torch/graph/random_state.h"
#include "torch/npu_ops/attention/core.h"
#include "torch/npu_ops/core/op.h"

namespace anynpu::backend::attention {

// The state may be one that is drawn at each replay of a graph.
Dropout drawn_dropout(Op& op, const Tensor& query, double keep_prob, RandomState state);

// For the call's kernels.
ops::dropout::Bits bits_of(TorchCall& call, const Dropout& dropout);

}  // namespace anynpu::backend::attention
