#pragma once

#include <cstdint>

#include "ops/core/kernel.cuh"

// Hopper's asynchronous matrix products exist only on sm_90a: guard a kernel's body with this, and
// ask instructions_of() first.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ANYNPU_HAS_WGMMA 1
#else
#define ANYNPU_HAS_WGMMA 0
#endif

// Launching grids, and what their warps have in common.
namespace anynpu::ops {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Whether all of these addresses and byte counts are multiples of `bytes`.
template <class... Values>
constexpr bool aligned_to(uintptr_t bytes, Values... values) {
  return ((uintptr_t)(values) | ...) % bytes == 0;
}

// Whether the current GPU runs the code that was compiled with Hopper's instructions.
bool runs_sm90();

// Of the current GPU.
int device_attribute(cudaDeviceAttr attribute);

// This also gives the thread the CUDA context that tensor maps need.
template <class... Parameters>
void allow_shared_bytes(void (*kernel)(Parameters...), size_t bytes) {
  cuda::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   static_cast<int>(bytes)),
              "cudaFuncSetAttribute");
}

// Sets the counter from which the next grid's blocks take their jobs.
void start_counter(int32_t* counter, int32_t value, cudaStream_t stream);

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// From Hopper on, the grid is set up while the kernel before it drains. So `kernel` must call
// await_earlier_kernels() before it touches what they may be using, and before it ends. An empty
// grid does nothing.
template <class... Parameters>
void launch_grid(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
                 const std::type_identity_t<Parameters>&... arguments) {
  if (grid.blocks == 0) return;
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                  .blockDim = static_cast<unsigned>(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream,
                                  .attrs = &overlap,
                                  .numAttrs = runs_sm90() ? 1U : 0U};
  cudaLaunchKernelEx(&config, kernel, arguments...);  // launch_on_cuda() collects the error.
}

__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this, the next grid may start, up to its await_earlier_kernels().
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline int lane_id() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int warp_id() { return static_cast<int>(threadIdx.x / kWarpSize); }
__device__ inline int warp_count() { return static_cast<int>(blockDim.x / kWarpSize); }

// Lane 0's value. The compiler can then keep it, and what follows from it, in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Every lane gets the result.
template <class T, class Operation>
__device__ T warp_reduce(T value, Operation operation) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
__device__ T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

template <class T>
__device__ T warp_max(T value) {
  return warp_reduce(value, [](T a, T b) { return a < b ? b : a; });
}

// Removes the lowest lane from a ballot and returns it; -1 if there is none.
__device__ inline int pop_lane(unsigned& lanes) {
  const int lane = __ffs(static_cast<int>(lanes)) - 1;
  lanes &= lanes - 1;
  return lane;
}

}  // namespace anynpu::ops
