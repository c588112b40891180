#pragma once

#include <span>

#include "torch/npu_ops/attention/core.h"

namespace anynpu::backend::attention {

// Attention to some of the keys.
struct Partial {
  at::Tensor out;        // [..., D]
  at::Tensor logsumexp;  // [...], in float32. Either infinity stands for a row without keys.
};

// Attention to all of them, in float32.
Partial merge(std::span<const Partial> parts);

}  // namespace anynpu::backend::attention
