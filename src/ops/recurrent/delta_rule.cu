#include "ops/core/for_each.cuh"
#include "ops/recurrent/delta_rule.h"

namespace anynpu::ops {
ANYNPU_CUDA_KERNEL(DeltaRule, launch_for_each<DeltaRule>);
}
