#pragma once

#include "torch/npu_ops/core/describe.h"

namespace anynpu::backend::quant {

// The largest size in each group of a matrix's rows, or 0. `row_groups` names each row's group.
Tensor peaks_of_groups(const Tensor& matrix, const Tensor& row_groups, int64_t groups);

}  // namespace anynpu::backend::quant
