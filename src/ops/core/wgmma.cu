#include "ops/core/wgmma.cuh"

#include <map>

namespace anynpu::ops::hopper {
namespace {

// No attribute tells sm_90a from sm_90, so this kernel's bound does.
constexpr int kBoundWithWgmma = 64;
__global__ void __launch_bounds__(ANYNPU_HAS_WGMMA ? kBoundWithWgmma : kWarpSize) probe() {}

}  // namespace

bool runs_wgmma() {
  thread_local std::map<int, bool> known;
  int device = 0;
  cuda::check(cudaGetDevice(&device), "cudaGetDevice");
  if (const auto found = known.find(device); found != known.end()) return found->second;
  cudaFuncAttributes attributes{};
  cuda::check(cudaFuncGetAttributes(&attributes, probe), "cudaFuncGetAttributes");
  return known[device] = attributes.maxThreadsPerBlock == kBoundWithWgmma;
}

}  // namespace anynpu::ops::hopper
