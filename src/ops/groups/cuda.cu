#include "ops/core/for_each.cuh"
#include "ops/groups/groups.h"

namespace anynpu::ops {

ANYNPU_CUDA_KERNEL(GroupEnds, launch_for_each<GroupEnds>);
ANYNPU_CUDA_KERNEL(ClearSpareRows, launch_for_each<ClearSpareRows>);
ANYNPU_CUDA_KERNEL(ClearEmptyGroups, launch_for_each<ClearEmptyGroups>);

}  // namespace anynpu::ops
