#include "ops/core/for_each.cuh"
#include "ops/index/kernels.h"

namespace anynpu::ops {

ANYNPU_CUDA_KERNEL(ScreenIndices, launch_for_each<ScreenIndices>);
ANYNPU_CUDA_KERNEL(CopySlices, launch_for_each<CopySlices>);

}  // namespace anynpu::ops
