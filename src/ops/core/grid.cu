#include "ops/core/grid.cuh"

#include <map>

namespace anynpu::ops {
namespace {

// No attribute tells sm_90a from sm_90, so this kernel's bound does.
constexpr int kBoundWithWgmma = 64;
__global__ void __launch_bounds__(ANYNPU_HAS_WGMMA ? kBoundWithWgmma : kWarpSize) probe() {}

// How the current GPU's code was compiled.
const cudaFuncAttributes& probed() {
  thread_local std::map<int, cudaFuncAttributes> known;
  int device = 0;
  cuda::check(cudaGetDevice(&device), "cudaGetDevice");
  if (const auto found = known.find(device); found != known.end()) return found->second;
  cudaFuncAttributes attributes{};
  cuda::check(cudaFuncGetAttributes(&attributes, probe), "cudaFuncGetAttributes");
  return known[device] = attributes;
}

__global__ void set_counter(int32_t* counter, int32_t value) {
  await_earlier_kernels();
  admit_next_kernel();
  *counter = value;
}

void answer(const InstructionsProbe& question, cudaStream_t /*stream*/) {
  using enum Instructions;
  constexpr Instructions kWithWgmma = ANYNPU_HAS_CUTLASS ? kHopperWithCutlass : kHopper;
  *question.answer = probed().maxThreadsPerBlock == kBoundWithWgmma ? kWithWgmma : kAmpere;
}

ANYNPU_CUDA_KERNEL(InstructionsProbe, answer);

}  // namespace

bool runs_sm90() { return probed().ptxVersion >= 90; }

int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cuda::check(cudaGetDevice(&device), "cudaGetDevice");
  cuda::check(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

void start_counter(int32_t* counter, int32_t value, cudaStream_t stream) {
  launch_grid(set_counter, {1, 1}, stream, counter, value);
}

}  // namespace anynpu::ops
