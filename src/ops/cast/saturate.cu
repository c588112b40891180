#include "ops/cast/saturate.h"
#include "ops/core/for_each.cuh"

namespace anynpu::ops {
ANYNPU_CUDA_KERNEL(Saturate, launch_for_each<Saturate>);
}
