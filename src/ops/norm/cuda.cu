// A team keeps its row in registers between the reduction and the store, so each byte moves once.

#include <algorithm>

#include "ops/core/pack.cuh"
#include "ops/core/row_team.cuh"
#include "ops/norm/kernels.h"

namespace anynpu::ops {
namespace {

template <class T, class W, class Team, bool kAdd>
__global__ void __launch_bounds__(kMaxRowThreads)
    normalize_rows(const RmsNorm norm, const Team team) {
  using Values = Pack<T, Team::kSize>;
  const int64_t row = team.row();
  const int64_t width = row < norm.rows ? norm.width : 0;
  const T* x = static_cast<const T*>(norm.x) + norm.start_in_x(row);
  const T* residual = static_cast<const T*>(norm.residual) + row * width;
  T* sum = static_cast<T*>(norm.sum) + row * width;
  T* y = static_cast<T*>(norm.y) + row * width;
  await_earlier_kernels();

  Values values[Team::kPacks];
  float squares = 0;
#pragma unroll 1
  for (int64_t start = 0; start < width; start += team.span()) {
    Values others[Team::kPacks];
    team.for_each_pack(start, width, [&](int p, int64_t column) {
      values[p].load(x + column);
      if (kAdd) others[p].load(residual + column);
    });
    team.for_each_pack(start, width, [&](int p, int64_t column) {
      if (kAdd) {
        values[p] = Values::of([&](int i) { return values[p][i] + others[p][i]; });
        values[p].store(sum + column);
      }
#pragma unroll
      for (int i = 0; i < Team::kSize; ++i) squares = fmaf(values[p][i], values[p][i], squares);
    });
  }
  const float rstd = rsqrtf(team.sum(squares) / static_cast<float>(norm.width) + norm.epsilon);
  if (row < norm.rows && team.member() == 0) norm.rstd[row] = rstd;

#pragma unroll 1
  for (int64_t start = 0; start < width; start += team.span()) {
    team.for_each_pack(start, width, [&](int p, int64_t column) {
      Pack<W, Team::kSize> gamma;
      gamma.load(static_cast<const W*>(norm.gamma.data) + column);
      if (width > team.span()) values[p].load((kAdd ? sum : x) + column);
      Values::of([&](int i) {
        return values[p][i] * rstd * (gamma[i] + norm.gamma_offset);
      }).store(y + column);
    });
  }
}

// A thread's share of one span of one row, in the backward pass.
template <class T, class Team>
struct GradRow {
  Pack<T, Team::kSize> x[Team::kPacks];
  Pack<T, Team::kSize> dy[Team::kPacks];
  float rstd;

  __device__ void load(const RmsNormGrad& grad, const Team& team, int64_t row, int64_t start) {
    if (row >= grad.rows) return;
    rstd = grad.rstd[row];
    team.for_each_pack(start, grad.width, [&](int p, int64_t column) {
      x[p].load(static_cast<const T*>(grad.x) + row * grad.width + column);
      dy[p].load(static_cast<const T*>(grad.dy) + row * grad.width + column);
    });
  }

  __device__ float normalized(int p, int i) const { return x[p][i] * rstd; }
};

// For rows that are wider than a span: the sum of dy * gamma * normalised x over each.
template <class T, class W, class Team>
__global__ void __launch_bounds__(kMaxRowThreads)
    dot_rows(const RmsNormGrad grad, const Team team) {
  const int64_t row = team.row();  // Such a team has its block to itself.
  await_earlier_kernels();
  float dot = 0;
  for (int64_t start = 0; start < grad.width; start += team.span()) {
    GradRow<T, Team> in;
    in.load(grad, team, row, start);
    team.for_each_pack(start, grad.width, [&](int p, int64_t column) {
      Pack<W, Team::kSize> gamma;
      gamma.load(static_cast<const W*>(grad.gamma.data) + column);
#pragma unroll
      for (int i = 0; i < Team::kSize; ++i) dot += in.dy[p][i] * in.normalized(p, i) * gamma[i];
    });
  }
  dot = team.sum(dot);
  if (team.member() == 0) grad.row_dots[row] = dot;
}

// Gives each member of the block's first team the sum of that member's values in all teams.
template <class Team>
__device__ float sum_over_teams(const Team& team, float value) {
  __shared__ float values[kMaxRowThreads];
  if (team.per_block() == 1) return value;
  values[threadIdx.x] = value;
  __syncthreads();
  if (team.index() == 0) {
#pragma unroll 1
    for (int i = 1; i < team.per_block(); ++i) value += values[i * team.size() + threadIdx.x];
  }
  __syncthreads();
  return value;
}

// A block stays on one span of the columns and walks down its part of the rows, with its share of
// dgamma in registers and the next row on its way.
template <class T, class W, class Team>
__global__ void __launch_bounds__(kMaxRowThreads)
    normalize_rows_grad(const RmsNormGrad grad, const Team team, const int parts) {
  const int part = blockIdx.x % parts;
  const int64_t start = int64_t{blockIdx.x / parts} * team.span();
  const int step = parts * team.per_block();
  const float per_column = 1 / static_cast<float>(grad.width);
  await_earlier_kernels();

  Pack<W, Team::kSize> gamma[Team::kPacks] = {};
  team.for_each_pack(start, grad.width, [&](int p, int64_t column) {
    gamma[p].load(static_cast<const W*>(grad.gamma.data) + column);
  });
  float sums[Team::kPacks][Team::kSize] = {};
  GradRow<T, Team> next = {};
  next.load(grad, team, part * team.per_block() + team.index(), start);

#pragma unroll 1
  for (int64_t first = part * team.per_block(); first < grad.rows; first += step) {
    const int64_t row = first + team.index();
    const int64_t width = row < grad.rows ? grad.width : 0;
    const GradRow<T, Team> in = next;
    next.load(grad, team, row + step, start);

    float dot = 0;
    team.for_each_pack(start, width, [&](int p, int64_t) {
#pragma unroll
      for (int i = 0; i < Team::kSize; ++i) {
        const float product = in.dy[p][i] * in.normalized(p, i);
        sums[p][i] += product;
        dot = fmaf(product, gamma[p][i], dot);
      }
    });
    const float mean = (grad.width > team.span() ? grad.row_dots[row] : team.sum(dot)) * per_column;
    team.for_each_pack(start, width, [&](int p, int64_t column) {
      Pack<T, Team::kSize>::of([&](int i) {
        return in.rstd * fmaf(in.dy[p][i], gamma[p][i], -in.normalized(p, i) * mean);
      }).store(static_cast<T*>(grad.dx) + row * width + column);
    });
  }

#pragma unroll
  for (auto& pack : sums) {
#pragma unroll
    for (float& sum : pack) sum = sum_over_teams(team, sum);
  }
  if (team.index() > 0) return;
  team.for_each_pack(start, grad.width, [&](int p, int64_t column) {
    constexpr int kFloats = std::min(Team::kSize, 4);
#pragma unroll
    for (int at = 0; at < Team::kSize; at += kFloats) {
      Pack<float, kFloats>::of([&](int i) {
        return sums[p][at + i];
      }).store(grad.part_sums + part * grad.width + column + at);
    }
  });
}

// A block has a column for each lane, and deals the parts over its warps.
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    add_parts(const RmsNormGrad grad, const int parts) {
  __shared__ float sums[kWarpSize][kWarpSize + 1];
  const int64_t first = int64_t{blockIdx.x} * kWarpSize;
  await_earlier_kernels();
  float sum = 0;
  if (first + lane_id() < grad.width) {
#pragma unroll 8
    for (int part = warp_id(); part < parts; part += kWarpSize) {
      sum += grad.part_sums[part * grad.width + first + lane_id()];
    }
  }
  sums[warp_id()][lane_id()] = sum;
  __syncthreads();
  sum = warp_sum(sums[lane_id()][warp_id()]);
  if (lane_id() == 0 && first + warp_id() < grad.width) grad.dgamma[first + warp_id()] = sum;
}

// How many blocks of this kernel the current GPU runs at once.
template <class Function>
int64_t resident_blocks(Function kernel, int threads) {
  int device = 0;
  int processors = 0;
  int blocks = 0;
  cuda::check(cudaGetDevice(&device), "cudaGetDevice");
  cuda::check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device),
              "cudaDeviceGetAttribute");
  cuda::check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, 0),
              "cudaOccupancyMaxActiveBlocksPerMultiprocessor");
  return int64_t{processors} * blocks;
}

template <class T, class W, class Team>
void launch_forward_rows(const RmsNorm& norm, cudaStream_t stream) {
  const Team team(norm.width);
  launch_grid(norm.residual != nullptr ? normalize_rows<T, W, Team, true>
                                       : normalize_rows<T, W, Team, false>,
              team.team_per_row(norm.rows), stream, norm, team);
}

template <class T, class W, class Team>
void launch_backward_rows(const RmsNormGrad& grad, cudaStream_t stream) {
  const Team team(grad.width);
  const Grid all_rows = team.team_per_row(grad.rows);
  const int64_t spans = ceil_div(grad.width, team.span());
  const auto kernel = normalize_rows_grad<T, W, Team>;
  const int64_t fitting = std::max<int64_t>(resident_blocks(kernel, all_rows.threads) / spans, 1);
  const auto parts = static_cast<int>(std::min({all_rows.blocks, grad.max_parts, fitting}));

  if (spans > 1) launch_grid(dot_rows<T, W, Team>, all_rows, stream, grad, team);
  launch_grid(kernel, {parts * spans, all_rows.threads}, stream, grad, team, parts);
  launch_grid(add_parts, {ceil_div(grad.width, kWarpSize), kWarpSize * kWarpSize}, stream, grad,
              parts);
}

void launch_forward(const RmsNorm& norm, cudaStream_t stream) {
  const bool aligned =
      aligned_to(16, norm.width * size_of(norm.dtype), norm.x, norm.gamma.data, norm.y,
                 norm.residual, norm.sum, norm.run_stride * size_of(norm.dtype));
  dispatch_weighted(norm.dtype, norm.gamma.dtype, [&]<class T, class W>() {
    if (aligned) return launch_forward_rows<T, W, RowTeam<kVectorSize<T>, 4>>(norm, stream);
    launch_forward_rows<T, W, RowTeam<1, 8>>(norm, stream);
  });
}

void launch_backward(const RmsNormGrad& grad, cudaStream_t stream) {
  const bool aligned =
      aligned_to(16, grad.width * size_of(grad.dtype), grad.x, grad.dy, grad.gamma.data, grad.dx);
  dispatch_weighted(grad.dtype, grad.gamma.dtype, [&]<class T, class W>() {
    if (aligned) return launch_backward_rows<T, W, RowTeam<kVectorSize<T>, 2>>(grad, stream);
    launch_backward_rows<T, W, RowTeam<1, 4>>(grad, stream);
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(RmsNorm, launch_forward);
ANYNPU_CUDA_KERNEL(RmsNormGrad, launch_backward);

}  // namespace anynpu::ops
