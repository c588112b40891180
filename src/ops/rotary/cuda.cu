// A thread takes two packs from each of up to kBatch rows that share their angles, such as the
// heads of a token. Reading the angles again for every row would double the traffic to the cache.

#include "ops/core/for_each.cuh"
#include "ops/core/pack.cuh"
#include "ops/rotary/kernels.h"

namespace anynpu::ops {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 4;

// How the rows are dealt to threads.
struct Batches {
  Outer counts;   // Of batches, along each axis.
  int axis = -1;  // Along which a batch has several rows, if there is one.
  int64_t axis_size = 1;
  int64_t x_stride = 0;
  int64_t out_stride = 0;
  int64_t distance = 0;  // Between a thread's two packs.
};

// With kNeighbours a pair lies within a pack. Otherwise it has one value in each.
template <class T, int kSize, bool kNeighbours, bool kBackward>
__global__ void __launch_bounds__(kThreads)
    rotate_packs(const Rotate rotate, const Batches batches) {
  using Values = Pack<T, kSize>;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t threads_per_row = rotate.width / (2 * kSize);
  const int64_t batch = thread / threads_per_row;
  const int64_t pair = (thread - batch * threads_per_row) * kSize;
  const int64_t column = pair + pair / batches.distance * batches.distance;
  Outer at = unravel(batch, batches.counts);
  await_earlier_kernels();
  if (at[0] >= batches.counts[0]) return;

  int64_t rows = batches.axis_size;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t step = axis == batches.axis ? kBatch : 0;
    rows -= at[axis] * step;
    at[axis] *= max(step, int64_t{1});
  }
  const T* from = rotate.x.row<T>(at) + column;
  T* to = rotate.out.row<T>(at) + column;

  const auto load = [&](Values(&packs)[2], const T* first) {
    packs[0].load(first);
    packs[1].load(first + batches.distance);
  };
  Values x[kBatch][2];
  Values cos[2];
  Values sin[2];
#pragma unroll
  for (int row = 0; row < kBatch; ++row) {
    if (row < rows) load(x[row], from + row * batches.x_stride);
  }
  load(cos, rotate.cos.row<T>(at) + column);
  load(sin, rotate.sin.row<T>(at) + column);

#pragma unroll
  for (int row = 0; row < kBatch; ++row) {
    if (row >= rows) break;
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      Values::of([&](int i) {
        const int q = kNeighbours ? p : 1 - p;  // The partner is value j of pack q.
        const int j = kNeighbours ? i ^ 1 : i;
        const bool first = (kNeighbours ? i % 2 : p) == 0;
        const float turned = x[row][q][j] * (kBackward ? sin[q][j] : sin[p][i]);
        return x[row][p][i] * cos[p][i] + (first == kBackward ? turned : -turned);
      }).store(to + row * batches.out_stride + p * batches.distance);
    }
  }
}

Batches plan_batches(const Rotate& rotate, int64_t distance) {
  Batches batches{.counts = rotate.sizes, .distance = distance};
  for (int axis = 0; axis < 3; ++axis) {
    const bool shared = rotate.cos.strides[axis] == 0 && rotate.sin.strides[axis] == 0;
    if (!shared || rotate.sizes[axis] <= batches.axis_size) continue;
    batches.axis = axis;
    batches.axis_size = rotate.sizes[axis];
    batches.x_stride = rotate.x.strides[axis];
    batches.out_stride = rotate.out.strides[axis];
  }
  if (batches.axis >= 0) batches.counts[batches.axis] = ceil_div(batches.axis_size, kBatch);
  return batches;
}

template <class T, int kSize, bool kNeighbours>
void launch_packs(const Rotate& rotate, cudaStream_t stream) {
  const Batches batches = plan_batches(rotate, kNeighbours ? rotate.width / 2 : rotate.distance);
  const Outer& counts = batches.counts;
  const int64_t threads = counts[0] * counts[1] * counts[2] * (rotate.width / (2 * kSize));
  launch_grid(rotate.backward ? rotate_packs<T, kSize, kNeighbours, true>
                              : rotate_packs<T, kSize, kNeighbours, false>,
              {ceil_div(threads, kThreads), kThreads}, stream, rotate, batches);
}

void launch(const Rotate& rotate, cudaStream_t stream) {
  const bool neighbours = rotate.distance == 1;
  const int64_t bytes = size_of(rotate.dtype);
  bool aligned = aligned_to(16, (neighbours ? rotate.width / 2 : rotate.distance) * bytes);
  for (const auto& [data, strides] : {rotate.x, rotate.cos, rotate.sin, rotate.out}) {
    aligned &= aligned_to(16, data, strides[0] * bytes, strides[1] * bytes, strides[2] * bytes);
  }
  dispatch_float(rotate.dtype, [&]<class T>() {
    if (!aligned) return launch_packs<T, 1, false>(rotate, stream);
    if (neighbours) return launch_packs<T, kVectorSize<T>, true>(rotate, stream);
    launch_packs<T, kVectorSize<T>, false>(rotate, stream);
  });
}

constexpr int kHeadsPerThread = 4;

// A thread has one frequency of a few heads of one token. Those of the key follow the query's.
template <class T>
__global__ void __launch_bounds__(kThreads)
    rotate_by_position(const __grid_constant__ RotateByPosition rotate, const int64_t batches) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const Outer at = unravel(index, {rotate.tokens, batches, rotate.frequencies});
  const int64_t token = at[0], frequency = at[2];
  const int64_t first = rotate.neighbours ? 2 * frequency : frequency;
  const int64_t distance = rotate.neighbours ? 1 : rotate.frequencies;
  await_earlier_kernels();
  if (token >= rotate.tokens) return;

  T values[kHeadsPerThread][2];
  T* outs[kHeadsPerThread];
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    int64_t head = at[1] * kHeadsPerThread + i;
    const bool of_key = head >= rotate.parts[0].count;
    const RotateByPosition::Heads heads = of_key ? rotate.parts[1] : rotate.parts[0];
    if (of_key) head -= rotate.parts[0].count;
    outs[i] = nullptr;
    if (head >= heads.count) continue;
    const int64_t column = head * rotate.head_size + first;
    const T* x = static_cast<const T*>(heads.x) + token * heads.x_stride + column;
    values[i][0] = x[0];
    values[i][1] = x[distance];
    outs[i] = static_cast<T*>(heads.out) + token * heads.out_stride + column;
  }
  const RotateByPosition::Angle angle = rotate.angle(token, frequency);
  const auto cos = static_cast<float>(T(angle.cos)), sin = static_cast<float>(T(angle.sin));
#pragma unroll
  for (int i = 0; i < kHeadsPerThread; ++i) {
    if (outs[i] == nullptr) continue;
    const auto a = static_cast<float>(values[i][0]), b = static_cast<float>(values[i][1]);
    outs[i][0] = T(a * cos - b * sin);
    outs[i][distance] = T(b * cos + a * sin);
  }
}

void launch_by_position(const RotateByPosition& rotate, cudaStream_t stream) {
  const int64_t heads = std::max<int64_t>(rotate.parts[0].count + rotate.parts[1].count, 1);
  const int64_t batches = ceil_div(heads, kHeadsPerThread);
  const Grid grid{ceil_div(rotate.tokens * batches * rotate.frequencies, kThreads), kThreads};
  dispatch_float(rotate.dtype, [&]<class T>() {
    launch_grid(rotate_by_position<T>, grid, stream, rotate, batches);
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(RotateByPosition, launch_by_position);
ANYNPU_CUDA_KERNEL(Rotate, launch);
ANYNPU_CUDA_KERNEL(AngleGrad, launch_for_each<AngleGrad>);

}  // namespace anynpu::ops
