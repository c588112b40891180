#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "ops/attention/forward.h"

namespace anynpu::backend::attention {

inline int32_t bounded(int64_t value) {
  constexpr int64_t kMost = ops::AttentionForward::kMaxExtent;
  return static_cast<int32_t>(std::clamp(value, -kMost, kMost));
}

// A tensor [B, N, S, D] at `data`, as our kernels take it.
inline ops::AttentionForward::Heads describe_heads(const at::Tensor& heads, void* data) {
  // An axis of one element may have any stride, but the GPU wants an aligned one.
  const auto stride = [&](int axis) {
    return heads.size(axis) == 1 ? heads.size(3) : heads.stride(axis);
  };
  return {.data = data,
          .item_stride = stride(0),
          .head_stride = stride(1),
          .token_stride = stride(2),
          .heads = bounded(heads.size(1)),
          .tokens = bounded(heads.size(2)),
          .size = bounded(heads.size(3))};
}

}  // namespace anynpu::backend::attention
