#pragma once

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::matmul {

extern const Operator kQuantMatmul;

// The axes of a product before its last two.
Shape broadcast_batches(const Op& op, In x1, In x2);

}  // namespace anynpu::backend::matmul
