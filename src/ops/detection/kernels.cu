#include "ops/core/for_each.cuh"
#include "ops/detection/overlap.h"
#include "ops/detection/regions.h"
#include "ops/detection/similarity.h"

namespace anynpu::ops::detection {
ANYNPU_CUDA_KERNEL(RotatedOverlaps, launch_for_each<RotatedOverlaps>);
ANYNPU_CUDA_KERNEL(Suppress, launch_for_each<Suppress>);
ANYNPU_CUDA_KERNEL(CheckDescending, launch_for_each<CheckDescending>);
ANYNPU_CUDA_KERNEL(Similarity, launch_for_each<Similarity>);
ANYNPU_CUDA_KERNEL(RoiAlign, launch_for_each<RoiAlign>);
ANYNPU_CUDA_KERNEL(PsRoiPool, launch_for_each<PsRoiPool>);
}  // namespace anynpu::ops::detection
