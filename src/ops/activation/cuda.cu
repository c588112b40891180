// A thread takes one pack of each half.

#include "ops/activation/kernels.h"
#include "ops/core/grid.cuh"
#include "ops/core/pack.cuh"

namespace anynpu::ops {
namespace {

constexpr int kThreads = 256;

__device__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

template <class T, int kSize, bool kBackward>
__global__ void __launch_bounds__(kThreads) swiglu_packs(const SwiGlu glu) {
  using Values = Pack<T, kSize>;
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSize;
  const int64_t row = at / glu.width;
  const int64_t in_x = at + row * glu.width;
  await_earlier_kernels();
  if (row >= glu.rows) return;

  Values a;
  Values b;
  a.load(static_cast<const T*>(glu.x) + in_x);
  b.load(static_cast<const T*>(glu.x) + in_x + glu.width);
  T* out = static_cast<T*>(glu.out);
  if constexpr (kBackward) {
    Values dy;
    dy.load(static_cast<const T*>(glu.dy) + at);
    float gate[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) gate[i] = sigmoid(a[i]);
    Values::of([&](int i) {
      return dy[i] * gate[i] * b[i] * fmaf(a[i], 1 - gate[i], 1);
    }).store(out + in_x);
    Values::of([&](int i) { return dy[i] * gate[i] * a[i]; }).store(out + in_x + glu.width);
  } else {
    Values::of([&](int i) { return a[i] * sigmoid(a[i]) * b[i]; }).store(out + at);
  }
}

template <class T, int kSize>
void launch_packs(const SwiGlu& glu, cudaStream_t stream) {
  launch_grid(glu.dy != nullptr ? swiglu_packs<T, kSize, true> : swiglu_packs<T, kSize, false>,
              {ceil_div(glu.rows * glu.width, kSize * kThreads), kThreads}, stream, glu);
}

void launch(const SwiGlu& glu, cudaStream_t stream) {
  const bool aligned = aligned_to(16, glu.width * size_of(glu.dtype), glu.x, glu.dy, glu.out);
  dispatch_float(glu.dtype, [&]<class T>() {
    if (aligned) return launch_packs<T, kVectorSize<T>>(glu, stream);
    launch_packs<T, 1>(glu, stream);
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(SwiGlu, launch);

}  // namespace anynpu::ops
