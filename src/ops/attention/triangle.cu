#include "ops/attention/triangle.h"
#include "ops/core/for_each.cuh"

namespace anynpu::ops {

ANYNPU_CUDA_KERNEL(CheckTriangle, launch_for_each<CheckTriangle>);

}  // namespace anynpu::ops
