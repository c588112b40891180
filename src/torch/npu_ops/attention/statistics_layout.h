#pragma once

#include "torch/npu_ops/attention/core.h"

namespace anynpu::backend::attention {

// How softmax_max and softmax_sum hold a [B, N, Sq] statistic: each value several times over.
class StatisticsLayout {
 public:
  static constexpr int64_t kCopies = 8;

  StatisticsLayout(const Problem& problem, bool packed, bool token_major);

  at::Tensor write(const at::Tensor& statistic) const;
  at::Tensor read(const at::Tensor& tensor) const;

 private:
  bool packed_;
  at::Tensor places_;  // Where each [N, T] value goes, if they are in blocks.
};

}  // namespace anynpu::backend::attention
