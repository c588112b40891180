// The CUDA forms of the kernels that are written for a team: a warp for each row.

#include "ops/core/team.cuh"
#include "ops/moe/kernels/gate.h"
#include "ops/moe/kernels/quantize.h"

namespace anynpu::ops::moe {
namespace {

constexpr int kWarps = 4;

Grid warp_per_row(int64_t rows) { return {ceil_div(rows, kWarps), kWarps * kWarpSize}; }

__device__ int64_t own_row() { return int64_t{blockIdx.x} * kWarps + warp_id(); }

__global__ void gate_tokens(const Gate gate) {
  extern __shared__ uint32_t shared_ranks[];
  await_earlier_kernels();
  const int64_t token = own_row();
  if (token >= gate.tokens) return;
  uint32_t* ranks = gate.scratch != nullptr ? gate.scratch + token * gate.ranks_per_token()
                                            : shared_ranks + warp_id() * gate.ranks_per_token();
  gate.run(token, ranks, WarpTeam{});
}

template <class T>
__global__ void quantize_rows(const Quantize quantize) {
  await_earlier_kernels();
  if (own_row() < quantize.rows) quantize.run<T>(own_row(), WarpTeam{});
}

void launch_gate(const Gate& gate, cudaStream_t stream) {
  Grid grid = warp_per_row(gate.tokens);
  if (gate.scratch == nullptr)
    grid.shared_bytes = kWarps * gate.ranks_per_token() * sizeof(uint32_t);
  launch_grid(gate_tokens, grid, stream, gate);
}

void launch_quantize(const Quantize& quantize, cudaStream_t stream) {
  dispatch_float(quantize.tokens.dtype, [&]<class T>() {
    launch_grid(quantize_rows<T>, warp_per_row(quantize.rows), stream, quantize);
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(Gate, launch_gate);
ANYNPU_CUDA_KERNEL(Quantize, launch_quantize);

}  // namespace anynpu::ops::moe
