#pragma once

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::sparse {

extern const Operator kLightningIndexerGrad;

}  // namespace anynpu::backend::sparse
