#include "ops/core/for_each.cuh"
#include "ops/index/checks.h"
#include "ops/index/kernels.h"

namespace anynpu::ops {

ANYNPU_CUDA_KERNEL(CheckRange, launch_for_each<CheckRange>);
ANYNPU_CUDA_KERNEL(CheckAscending, launch_for_each<CheckAscending>);
ANYNPU_CUDA_KERNEL(GroupEnds, launch_for_each<GroupEnds>);
ANYNPU_CUDA_KERNEL(ScreenIndices, launch_for_each<ScreenIndices>);
ANYNPU_CUDA_KERNEL(CopySlices, launch_for_each<CopySlices>);

}  // namespace anynpu::ops
