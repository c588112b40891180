#include "ops/core/grid.cuh"

#include <map>

namespace anynpu::ops {
namespace {

__global__ void probe() {}

}  // namespace

bool runs_sm90() {
  thread_local std::map<int, bool> known;
  int device = 0;
  cuda::check(cudaGetDevice(&device), "cudaGetDevice");
  if (const auto found = known.find(device); found != known.end()) return found->second;
  cudaFuncAttributes attributes{};
  cuda::check(cudaFuncGetAttributes(&attributes, probe), "cudaFuncGetAttributes");
  return known[device] = attributes.ptxVersion >= 90;
}

}  // namespace anynpu::ops
