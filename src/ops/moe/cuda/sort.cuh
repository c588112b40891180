#pragma once

#include "ops/core/grid.cuh"
#include "ops/moe/kernels/sort.h"

namespace anynpu::ops::moe {

// Unless there are no keys, the next grid starts only after all work before the sort is done. So it
// may read anything but the sort's results before its await_earlier_kernels().
void launch_sort(const Sort& sort, cudaStream_t stream);

}  // namespace anynpu::ops::moe
