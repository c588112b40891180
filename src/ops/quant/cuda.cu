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

// The dtype is looked up once, so that the loads do not wait for each other.
template <int kSize>
__device__ void load_numbers(const EncodeRows::Numbers& numbers, int64_t column, float otherwise,
                             float (&values)[kSize]) {
  const auto load = [&](const auto* data) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = static_cast<float>(data[column + i]);
  };
  if (numbers.stride == 0) {
    const float value = numbers.at(0, otherwise);
    for (float& each : values) each = value;
    return;
  }
  switch (numbers.dtype) {
    case DType::kInt8: return load(static_cast<const int8_t*>(numbers.data));
    case DType::kUInt8: return load(static_cast<const uint8_t*>(numbers.data));
    case DType::kInt32: return load(static_cast<const int32_t*>(numbers.data));
    case DType::kFloat16: return load(static_cast<const Float16*>(numbers.data));
    case DType::kBFloat16: return load(static_cast<const BFloat16*>(numbers.data));
    default: return load(static_cast<const float*>(numbers.data));
  }
}

// Each pass reads the row again, which the cache still holds.
template <class T, int kSize>
__global__ void __launch_bounds__(kMaxRowThreads)
    encode_rows(const __grid_constant__ EncodeRows encode, const RowTeam<kSize, 1> team) {
  using Values = Pack<T, kSize>;
  const int64_t row = team.row();
  const int64_t width = row < encode.rows ? encode.width : 0, first = row * width;
  await_earlier_kernels();
  if (blockIdx.x == 0 && threadIdx.x == 0) encode.clear_unused();

  const auto read = [](const void* data, int64_t index) {
    Values pack;
    pack.load(static_cast<const T*>(data) + index);
    return pack;
  };
  const auto for_each_sum = [&](const auto& step) {
#pragma unroll 1
    for (int64_t column = team.member() * kSize; column < width; column += team.span()) {
      const bool adds = encode.residual != nullptr;
      const Values x = read(encode.x, first + column);
      const Values other = adds ? read(encode.residual, first + column) : x;
      float values[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = adds ? x[i] + other[i] : x[i];
      step(column, values);
    }
  };

  float rstd = 1;
  if (encode.gamma != nullptr) {
    float squares = 0;
    for_each_sum([&](int64_t column, const float (&values)[kSize]) {
      for (const float value : values) squares = fmaf(value, value, squares);
      if (encode.sum == nullptr) return;
      Values::of([&](int i) {
        return values[i];
      }).store(static_cast<T*>(encode.sum) + first + column);
    });
    rstd = rsqrtf(team.sum(squares) / static_cast<float>(encode.width) + encode.epsilon);
  }

  const auto rescale = [&](const EncodeRows::Result& result, int64_t column,
                           float (&values)[kSize]) {
    if (encode.gamma != nullptr) {
      const bool shifts = encode.beta != nullptr;
      const Values gamma = read(encode.gamma, column);
      const Values beta = shifts ? read(encode.beta, column) : gamma;
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        values[i] = values[i] * rstd * gamma[i] + (shifts ? beta[i] : -0.F);
    }
    float scales[kSize], offsets[kSize];
    load_numbers(result.scale, column, 1, scales);
    load_numbers(result.offset, column, -0.F, offsets);
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      values[i] = (encode.divides ? values[i] / scales[i] : values[i] * scales[i]) + offsets[i];
  };

#pragma unroll 1
  for (const EncodeRows::Result& result : encode.results) {
    if (result.y == nullptr) continue;
    const bool finds_scale = result.row_scales != nullptr;
    float scale = 1;
    if (finds_scale) {
      float peak = 0;
      for_each_sum([&](int64_t column, float (&values)[kSize]) {
        rescale(result, column, values);
        for (const float value : values) peak = larger_size(peak, value);
      });
      peak = team.reduce(peak, [](float a, float b) { return larger_size(a, b); });
      scale = peak / encode.codec.largest;
      if (row < encode.rows && team.member() == 0) result.row_scales[row] = scale;
    }
    const Divisor divisor(scale);
    const Codec codec = finds_scale ? encode.codec : encode.widened_codec();
    for_each_sum([&](int64_t column, float (&values)[kSize]) {
      Codes codes;
      if (!result.is_zeros) {
        rescale(result, column, values);
        if (finds_scale) divisor.divide(values);
        for (float& value : values) value = isnan(value) ? 0 : fminf(value, encode.codec.largest);
        codes = encode_values(codec, values);
      }
      codes.store_bytes<kSize>(result.y + first + column);
    });
  }
}

template <class T, int kSize>
void launch_encoding(const EncodeRows& encode, cudaStream_t stream) {
  const RowTeam<kSize, 1> team(encode.width);
  launch_grid(encode_rows<T, kSize>, team.team_per_row(encode.rows), stream, encode, team);
}

void launch_encode_rows(const EncodeRows& encode, cudaStream_t stream) {
  const bool aligned =
      aligned_to(16, encode.width * size_of(encode.dtype), encode.x, encode.residual, encode.sum,
                 encode.gamma, encode.beta, encode.results[0].y, encode.results[1].y);
  dispatch_float(encode.dtype, [&]<class T>() {
    if (aligned) return launch_encoding<T, kVectorSize<T>>(encode, stream);
    launch_encoding<T, 1>(encode, stream);
  });
}

}  // namespace

ANYNPU_CUDA_KERNEL(EncodeRows, launch_encode_rows);
ANYNPU_CUDA_KERNEL(DynamicQuant, launch);
ANYNPU_CUDA_KERNEL(PackInt4, launch_for_each<PackInt4>);

}  // namespace anynpu::ops
