#include "ops/core/for_each.cuh"
#include "ops/matmul/groups.h"

namespace anynpu::ops {

ANYNPU_CUDA_KERNEL(ClearSpareRows, launch_for_each<ClearSpareRows>);
ANYNPU_CUDA_KERNEL(ClearEmptyGroups, launch_for_each<ClearEmptyGroups>);

}  // namespace anynpu::ops
