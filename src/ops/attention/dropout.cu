#include "ops/attention/dropout_kernels.h"
#include "ops/core/for_each.cuh"

namespace anynpu::ops::dropout {

ANYNPU_CUDA_KERNEL(DrawBits, launch_for_each<DrawBits>);
ANYNPU_CUDA_KERNEL(ReadBits, launch_for_each<ReadBits>);

}  // namespace anynpu::ops::dropout
