#pragma once

#include <ATen/ops/cat.h>

#include "torch/npu_ops/core/record.h"

// What the detection operators share. They compute in float32.
namespace anynpu::backend::detection {

inline constexpr DTypes kBoxDTypes = {kFloat32, kFloat16};

// For a kernel to read.
inline const float* floats(Op& op, const Tensor& tensor) {
  return op.dense("the boxes", tensor.to(at::kFloat)).as<float>();
}

// Returns the number of rows.
inline Size check_rows(const Op& op, In boxes, int64_t width) {
  op.check_rank(boxes, 2);
  op.check_tensor(boxes, kBoxDTypes, {{boxes.shape[0], width}});
  return boxes.shape[0];
}

// Boxes of two corners along an axis, as centres and sizes. Whatever follows the corners is `rest`.
struct Centred {
  Centred(const Tensor& boxes, int64_t axis) {
    const Tensor all = boxes.to(at::kFloat), low = all.narrow(axis, 0, 2);
    const Tensor high = all.narrow(axis, 2, 2);
    centre = low.add(high).mul_(0.5);
    size = high.sub(low);
    rest = all.slice(axis, 4);
  }

  Tensor centre;
  Tensor size;
  Tensor rest;
};

}  // namespace anynpu::backend::detection
