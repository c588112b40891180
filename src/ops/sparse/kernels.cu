#include "ops/core/for_each.cuh"
#include "ops/sparse/places.h"
#include "ops/sparse/ranks.h"

namespace anynpu::ops {

ANYNPU_CUDA_KERNEL(PlaceQueries, launch_for_each<PlaceQueries>);
ANYNPU_CUDA_KERNEL(SelectKeys, launch_for_each<SelectKeys>);
ANYNPU_CUDA_KERNEL(RankKeys, launch_for_each<RankKeys>);

}  // namespace anynpu::ops
