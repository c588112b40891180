#pragma once

#include "ops/attention/forward.h"

namespace anynpu::ops {

// The gradients of an AttentionForward, on Hopper, for heads of up to kMaxGpuSizeWithTerms. Rows
// and keys outside the segments are not written.
struct AttentionBackward {
  static constexpr std::string_view kName = "AttentionBackward";

  // Without copies or a table. Its results may be those of a softmax over more keys.
  AttentionForward forward;
  AttentionForward::Heads out_grad, query_grad, key_grad, value_grad;
  float* delta;  // Scratch memory, shaped like the statistics.

  // Optional, and added to. Where it is broadcast, the order of the additions varies.
  float* bias_grad;
  std::array<int64_t, 4> bias_grad_strides;
};

}  // namespace anynpu::ops
