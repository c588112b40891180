// A team keeps its row in registers while it finds the scale.

#include "ops/core/for_each.cuh"
#include "ops/core/pack.cuh"
#include "ops/core/row_team.cuh"
#include "ops/quant/codec.cuh"
#include "ops/quant/kernels.h"

namespace anynpu::ops {
namespace {

template <class T, class W, class Team, bool kSmooth>
__global__ void __launch_bounds__(kMaxRowThreads)
    quantize_rows(const DynamicQuant quant, const Team team) {
  const int64_t row = team.row();
  const int64_t width = row < quant.rows ? quant.width : 0;
  await_earlier_kernels();
  const T* x = static_cast<const T*>(quant.x) + row * width;
  const W* smooth = static_cast<const W*>(quant.smooth.data) + quant.group_of(row) * width;

  Pack<T, Team::kSize> packs[Team::kPacks];
  const auto load = [&](int64_t start) {
    team.for_each_pack(start, width, [&](int p, int64_t column) { packs[p].load(x + column); });
  };
  const auto for_each_value = [&](int p, int64_t column, const auto& step) {
    Pack<W, Team::kSize> factors;
    if (kSmooth) factors.load(smooth + column);
#pragma unroll
    for (int i = 0; i < Team::kSize; ++i) step(i, kSmooth ? packs[p][i] * factors[i] : packs[p][i]);
  };

  float peak = 0;
#pragma unroll 1
  for (int64_t start = 0; start < width; start += team.span()) {
    load(start);
    team.for_each_pack(start, width, [&](int p, int64_t column) {
      for_each_value(p, column, [&](int, float value) { peak = larger_size(peak, value); });
    });
  }
  peak = team.reduce(peak, [](float a, float b) { return larger_size(a, b); });
  const float scale = peak / quant.target;
  if (row < quant.rows && team.member() == 0) quant.scale[row] = scale;

  const Divisor divisor(scale);
#pragma unroll 1
  for (int64_t start = 0; start < width; start += team.span()) {
    if (width > team.span()) load(start);
    team.for_each_pack(start, width, [&](int p, int64_t column) {
      float values[Team::kSize];
      for_each_value(p, column, [&](int i, float value) { values[i] = value; });
      divisor.divide(values);
      encode_values(quant.codec, values)
          .template store_bytes<Team::kSize>(quant.y + row * width + column);
    });
  }
}

template <class T, class W, class Team>
void launch_rows(const DynamicQuant& quant, cudaStream_t stream) {
  const Team team(quant.width);
  launch_grid(quant.smooth ? quantize_rows<T, W, Team, true> : quantize_rows<T, T, Team, false>,
              team.team_per_row(quant.rows), stream, quant, team);
}

void launch(const DynamicQuant& quant, cudaStream_t stream) {
  const bool aligned =
      aligned_to(16, quant.width * size_of(quant.dtype), quant.x, quant.smooth.data, quant.y);
  dispatch_weighted(quant.dtype, quant.smooth.dtype, [&]<class T, class W>() {
    if (aligned) return launch_rows<T, W, RowTeam<kVectorSize<T>, 4>>(quant, stream);
    launch_rows<T, W, RowTeam<1, 8>>(quant, stream);
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(DynamicQuant, launch);
ANYNPU_CUDA_KERNEL(PackInt4, launch_for_each<PackInt4>);

}  // namespace anynpu::ops
