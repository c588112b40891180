#include "ops/core/for_each.cuh"
#include "ops/moe/kernels/experts.h"
#include "ops/moe/kernels/indices.h"
#include "ops/moe/kernels/map_indices.h"
#include "ops/moe/kernels/routing_indices.h"

namespace anynpu::ops::moe {

ANYNPU_CUDA_KERNEL(CountBelow, launch_for_each<CountBelow>);
ANYNPU_CUDA_KERNEL(DescribeRows, launch_for_each<DescribeRows>);
ANYNPU_CUDA_KERNEL(SumParts, launch_for_each<SumParts>);
ANYNPU_CUDA_KERNEL(Fill, launch_for_each<Fill>);
ANYNPU_CUDA_KERNEL(MoveValues, launch_for_each<MoveValues>);
ANYNPU_CUDA_KERNEL(ReadMap, launch_for_each<ReadMap>);
ANYNPU_CUDA_KERNEL(DropUnused, launch_for_each<DropUnused>);
ANYNPU_CUDA_KERNEL(CellKeys, launch_for_each<CellKeys>);
ANYNPU_CUDA_KERNEL(TakeCapacity, launch_for_each<TakeCapacity>);
ANYNPU_CUDA_KERNEL(PaddedCells, launch_for_each<PaddedCells>);
ANYNPU_CUDA_KERNEL(RenumberSlots, launch_for_each<RenumberSlots>);
ANYNPU_CUDA_KERNEL(LocalExperts, launch_for_each<LocalExperts>);
ANYNPU_CUDA_KERNEL(PlaceSlots, launch_for_each<PlaceSlots>);
ANYNPU_CUDA_KERNEL(InvertSlots, launch_for_each<InvertSlots>);
ANYNPU_CUDA_KERNEL(ExpertCounts, launch_for_each<ExpertCounts>);
ANYNPU_CUDA_KERNEL(ExpertPairs, launch_for_each<ExpertPairs>);
ANYNPU_CUDA_KERNEL(SumBlocks, launch_for_each<SumBlocks>);
ANYNPU_CUDA_KERNEL(RowExperts, launch_for_each<RowExperts>);

}  // namespace anynpu::ops::moe
