#pragma once

#include <array>
#include <cstdint>

#include "ops/core/tensor.h"

namespace anynpu::ops {

// A tensor as it lies in memory, for the few operators that would lose much to a staged copy.
struct Strided {
  Strided() = default;

  explicit Strided(const Tensor& contiguous) : tensor(contiguous) {
    if (tensor.data == nullptr) return;  // Its sizes may be symbolic.
    int64_t stride = 1;
    for (int axis = tensor.shape.rank() - 1; axis >= 0; --axis) {
      strides[axis] = stride;
      stride *= tensor.shape[axis];
    }
  }

  Tensor tensor;
  std::array<int64_t, Shape::kMaxRank> strides{};  // In elements.
};

}  // namespace anynpu::ops
