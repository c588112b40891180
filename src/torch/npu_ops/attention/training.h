#pragma once

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention {

extern const Operator kFusionAttentionGrad;

}  // namespace anynpu::backend::attention
