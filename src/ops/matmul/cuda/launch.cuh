#pragma once

#include <algorithm>

#include "ops/matmul/cuda/consumer.cuh"

// One block stays on each multiprocessor and takes tiles from a counter. Which block computes a
// tile has no effect on its values.
namespace anynpu::ops::product {

template <class Operands, class Shape, class Job>
__global__ void __launch_bounds__(kThreads, 1) multiply_tiles(const __grid_constant__ Job job) {
#if ANYNPU_HAS_WGMMA
  extern __shared__ __align__(hopper::kPanelAlignment) unsigned char memory[];
  auto& shared = *reinterpret_cast<Shared<Shape>*>(memory);
  if (threadIdx.x == 0) {
    shared.stages.init(Shape::kSharers * kGroupWarps,
                       kGroupWarps + (job.copies() ? kGroupThreads : 0));
    shared.tiles.init(Shape::kSharers * kGroupWarps);
    for (hopper::Barrier& barrier : shared.may_multiply) barrier.init(kGroupWarps);
    hopper::publish_shared_writes();
  }
  __syncthreads();
  await_earlier_kernels();
  admit_next_kernel();

  const int warpgroup = uniform(warp_id() / kGroupWarps);
  if (warpgroup == 0) {
    hopper::shrink_registers<kProducerRegisters>();
    produce<Operands>(job, shared);
  } else {
    hopper::grow_registers<kConsumerRegisters>();
    Consumer<Operands, Shape>(shared, warpgroup - 1).run(job);
  }
#endif
}

// `complete` adds the maps to the job. `tiles` is a bound.
template <class Operands, class Shape, class Job, class Complete>
void launch_tiles(Job job, int64_t tiles, cudaStream_t stream, const Complete& complete) {
  constexpr auto kKernel = multiply_tiles<Operands, Shape, Job>;
  constexpr size_t kSharedBytes = sizeof(Shared<Shape>);
  if (tiles == 0) return;
  allow_shared_bytes(kKernel, kSharedBytes);
  complete(job);
  const auto blocks = std::min<int64_t>(tiles, device_attribute(cudaDevAttrMultiProcessorCount));
  start_counter(job.product.counter, static_cast<int32_t>(blocks), stream);
  launch_grid(kKernel, {blocks, kThreads, kSharedBytes}, stream, job);
}

inline CUtensorMap map_of(const void* data, int64_t row_bytes, int64_t rows, int64_t stride,
                          int64_t count = 1, int64_t matrix_stride = 0, int box_rows = kPanelRows,
                          int box_bytes = kPanelRowBytes) {
  const int64_t next = (count > 1 ? matrix_stride : stride) / 2;
  return hopper::panel_map(data, {row_bytes / 2, rows, count, 1}, {stride / 2, next, next},
                           box_rows, box_bytes);
}

inline CUtensorMap map_of(const PickedRows& rows, int64_t row_bytes, int64_t count) {
  if (rows.picked != nullptr || count == 0) return {};
  return map_of(rows.data, row_bytes, count, rows.stride);
}

inline ResultMap result_map(void* data, int width, int64_t rows, int64_t row_stride, int layers = 1,
                            int64_t layer_stride = 0) {
  if (data == nullptr) return {};
  return {map_of(data, 2 * width, rows, 2 * row_stride, layers, 2 * layer_stride, kBoxRows), data,
          row_stride, layer_stride, width};
}

template <class Operands, bool kTogether>
void launch_as(const GroupedMatmul& product, cudaStream_t stream) {
  using Shape = Tiling<Operands, kTogether>;
  const RowGroups& groups = product.groups;
  const int halves = product.epilogue == GroupedMatmul::Epilogue::kSwiGlu ? 2 : 1;
  MatmulJob job{.product = product,
                .row_bytes = product.inputs * Operands::kBytes,
                .panel_columns = kPanelRows / halves};
  job.column_tiles = tiles_for(product.outputs, Shape::kColumnPanels * job.panel_columns);
  const int64_t row_tiles = std::min(groups.rows, groups.rows / Shape::kRows + groups.count + 1);
  launch_tiles<Operands, Shape>(job, row_tiles * job.column_tiles, stream, [&](MatmulJob& to) {
    const int64_t columns = int64_t{halves} * product.outputs;
    const auto [inner, outer] = product.transposed
                                    ? std::pair<int64_t, int64_t>(product.inputs, columns)
                                    : std::pair<int64_t, int64_t>(columns, product.inputs);
    constexpr int kBits =
        Operands::kIntegerBits != 0 ? Operands::kIntegerBits : 8 * Operands::kBytes;
    const bool is_tall = Operands::kIntegerBits != 0 && product.transposed;
    to.weight_map =
        map_of(product.weight, inner * kBits / 8, outer, product.weight_stride, groups.count,
               product.group_stride, is_tall ? integers::kColumns : kPanelRows,
               is_tall ? integers::kDepth * kBits / 8 : kPanelRowBytes);
    to.x_map = map_of(product.x, to.row_bytes, groups.rows);
    to.y = result_map(product.y, product.outputs, groups.rows, product.outputs);
    if (halves == 2)
      to.hidden =
          result_map(product.hidden, product.outputs, groups.rows, columns, 2, product.outputs);
  });
}

template <class Operands, bool kTogether>
void launch_as(const GroupedOuterProduct& product, cudaStream_t stream) {
  using Shape = Tiling<Operands, kTogether>;
  const OuterProductJob job{
      .product = product,
      .column_tiles = tiles_for(product.right_width, Shape::kColumnPanels * kPanelRows)};
  const int64_t row_tiles =
      int64_t{product.groups.count} * tiles_for(product.left_width, Shape::kRows);
  launch_tiles<Operands, Shape>(
      job, row_tiles * job.column_tiles, stream, [&](OuterProductJob& to) {
        to.left_map = map_of(product.left, 2 * product.left_width, product.groups.rows);
        to.right_map = map_of(product.right, 2 * product.right_width, product.groups.rows);
        to.y = result_map(product.y, product.right_width, product.left_width, product.right_width,
                          product.groups.count, int64_t{product.left_width} * product.right_width);
      });
}

// In a file of its own, so that it compiles beside the others.
void launch_expanding(const GroupedMatmul& product, cudaStream_t stream);

}  // namespace anynpu::ops::product
