#pragma once

#include "torch/npu_ops/core/describe.h"

namespace anynpu::backend::activation {

struct Clipping {
  double alpha;
  double limit;
  double bias;
  bool interleaved;
};

// A contiguous [rows, 2 * width] gives float32 [rows, width].
Tensor clipped_swiglu(const Tensor& x, const Clipping& clipping);

}  // namespace anynpu::backend::activation
