// Each value is read once, in a 16-byte vector, and stays in a register while its block's scale is
// found. Shapes that allow no vectors go to a plain kernel.

#include <array>
#include <bit>

#include "ops/core/grid.cuh"
#include "ops/core/pack.cuh"
#include "ops/quant/blocks.h"
#include "ops/quant/codec.cuh"

namespace anynpu::ops {
namespace block_kernels {

using Scale = BlockQuant::Scale;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kRun = 8;  // Consecutive values that one thread holds.
using Values = float[kRun];

// larger_size() for the values in a word. Widening them first would cost twice the registers.
template <class T>
__device__ uint32_t larger_sizes(uint32_t a, uint32_t b) {
  if constexpr (sizeof(T) == 4) {
    return __float_as_uint(larger_size(__uint_as_float(a), __uint_as_float(b)));
  } else {
    using Two = std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>;
    return bit_cast<uint32_t>(__hmax2_nan(__habs2(bit_cast<Two>(a)), __habs2(bit_cast<Two>(b))));
  }
}

// Zeros unless it is loaded.
template <class T>
struct Run : Pack<T, kRun> {
  static constexpr int kWords = kRun * sizeof(T) / 4;

  __device__ Run() : Pack<T, kRun>{} {}

  __device__ void unpack(Values& values) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = (*this)[i];
  }
  __device__ uint32_t word(int i) const { return bit_cast<std::array<uint32_t, kWords>>(*this)[i]; }
  __device__ float peak() const {
    uint32_t peaks = word(0);
#pragma unroll
    for (int i = 1; i < kWords; ++i) peaks = larger_sizes<T>(peaks, word(i));
    return larger_size(widen<T>(peaks, 0), widen<T>(peaks, 1));
  }
};

// Over the lanes whose numbers differ only in the bits from `first` up to below `bound`.
__device__ inline float peak_of_lanes(float peak, int first, int bound) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= first && distance < bound) {
      peak = larger_size(peak, __shfl_xor_sync(kAllLanes, peak, distance));
    }
  }
  return peak;
}

template <class T>
__device__ Codes encode_mx(const Codec& codec, const Run<T>& run, uint32_t scale) {
  if (scale == kNanScale) return {};
  const float factor = inverse_of_scale(scale);
  Values values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = run[i] * factor;
  return encode_minifloats(codec, values);
}

template <class T>
__device__ Codes encode_ratio(const Codec& codec, const Run<T>& run, const Divisor& divisor) {
  Values values;
  run.unpack(values);
  divisor.divide(values);
  return encode_values(codec, values);
}

// Blocks of one row. A warp takes kRuns stretches of 32 runs, from rows that are padded to `pitch`
// runs: a whole number of blocks.
constexpr int kRuns = 4;

template <class T, Scale kScale, bool kTwoLevels = false>
__global__ void __launch_bounds__(kThreads)
    along_rows(const BlockQuant quant, const uint32_t pitch, const uint32_t count) {
  const Blocks& blocks = quant.blocks;
  const uint32_t first = (blockIdx.x * kWarps + warp_id()) * kRuns * kWarpSize + lane_id();
  const int lanes = static_cast<int>(blocks.width) / kRun, shift = __ffs(lanes) - 1;
  const bool padded = int64_t{pitch} * kRun != blocks.columns;
  await_earlier_kernels();

  Run<T> runs[kRuns];
  int64_t elements[kRuns];  // -1 in the padding.
#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    const uint32_t index = first + r * kWarpSize;
    elements[r] = index < count ? int64_t{index} * kRun : -1;
    if (padded && index < count) {
      const int64_t column = int64_t{index % pitch} * kRun;
      elements[r] = column < blocks.columns ? index / pitch * blocks.columns + column : -1;
    }
    if (elements[r] >= 0) runs[r].load(static_cast<const T*>(quant.x) + elements[r]);
  }

  if constexpr (kTwoLevels) {
    static_assert(kOuterBlock == 2 * kWarpSize * kRun);
#pragma unroll
    for (int r = 0; r < kRuns; r += 2) {
      const float peak = larger_size(runs[r].peak(), runs[r + 1].peak());
      const float scale = peak_of_lanes(peak, 1, kWarpSize) / quant.target;
      const uint32_t index = first + r * kWarpSize;
      if (lane_id() == 0 && index < count) quant.outer_scales[index / (2 * kWarpSize)] = scale;
      const Divisor divisor(scale);
#pragma unroll
      for (int half = r; half < r + 2; ++half) {
        Values values;
        runs[half].unpack(values);
        divisor.divide(values);
        static_cast<Pack<T, kRun>&>(runs[half]) =
            Pack<T, kRun>::of([&](int i) { return values[i]; });
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kRuns; ++r) {
    const uint32_t index = first + r * kWarpSize;
    bool leads = (index & (lanes - 1)) == 0 && index < count;
    int64_t block = index >> shift;
    if (kTwoLevels && padded) {  // Its rows are padded further than its scales.
      leads &= (index % pitch >> shift) < blocks.across;
      block = index / pitch * blocks.across + (index % pitch >> shift);
    }
    Codes codes;
    if constexpr (kScale == Scale::kMx) {
      const uint32_t scale = quant.rule(peak_of_lanes(runs[r].peak(), 1, lanes));
      if (leads) quant.row_scales[block] = static_cast<uint8_t>(scale);
      codes = encode_mx(quant.codec, runs[r], scale);
    } else if constexpr (kScale == Scale::kRatio) {
      const float scale = peak_of_lanes(runs[r].peak(), 1, lanes) / quant.target;
      if (leads) quant.scales[block] = scale;
      codes = encode_ratio(quant.codec, runs[r], Divisor(scale));
    } else {
      Values values;
      runs[r].unpack(values);
      if (quant.scales != nullptr) Divisor(*quant.scales).divide(values);
#pragma unroll
      for (float& value : values) value = isnan(value) ? 0 : value;
      codes = encode_values(quant.codec, values);
    }
    if (elements[r] >= 0) codes.store(quant.codec, quant.y, elements[r]);
  }
}

// MX blocks of 32 rows. A warp takes 64 columns of a strip: 8 lanes across, and 4 down.
enum class Tile : uint8_t { kColumns, kColumnsAndRows, kSquares };
constexpr int kTileLanes = 8;
constexpr int kTileColumns = kTileLanes * kRun;
constexpr int kLanesDown = kWarpSize / kTileLanes;
constexpr int kTileRuns = kMxBlock / kLanesDown;
constexpr int kBlockLanes = kMxBlock / kRun;

// `by_row` has the scales of rows, and for kColumnsAndRows their codes.
template <class T, Tile kTile>
__global__ void __launch_bounds__(kThreads, 3)
    along_columns(const BlockQuant quant, const BlockQuant by_row, const uint32_t tiles_across) {
  const Blocks& blocks = quant.blocks;
  const uint32_t tile = blockIdx.x * kWarps + warp_id();
  const int64_t column =
      int64_t{tile % tiles_across} * kTileColumns + lane_id() % kTileLanes * kRun;
  const int down = lane_id() / kTileLanes;
  await_earlier_kernels();
  if (tile / tiles_across >= blocks.matrices * blocks.strips) return;

  const Blocks::Strip strip = blocks.strip(tile / tiles_across);
  const int rows_left = static_cast<int>(strip.rows) - down;
  const bool inside = column < blocks.columns;
  const int64_t first = (strip.first_row + down) * blocks.columns + column;
  const int64_t step = kLanesDown * blocks.columns;
  const auto has_row = [&](int r) { return r * kLanesDown < rows_left; };
  const auto set_row_scale = [&](int r, uint32_t scale) {
    if (lane_id() % kBlockLanes != 0 || !has_row(r)) return;
    const int64_t row = strip.first_row + down + r * kLanesDown;
    by_row.row_scales[row * by_row.blocks.across + column / kMxBlock] = static_cast<uint8_t>(scale);
  };

  Run<T> runs[kTileRuns];
#pragma unroll
  for (int r = 0; r < kTileRuns; ++r) {
    if (inside && has_row(r)) runs[r].load(static_cast<const T*>(quant.x) + first + r * step);
  }

  if constexpr (kTile == Tile::kColumnsAndRows) {
#pragma unroll
    for (int r = 0; r < kTileRuns; ++r) {
      const uint32_t scale = quant.rule(peak_of_lanes(runs[r].peak(), 1, kBlockLanes));
      set_row_scale(r, scale);
      const Codes codes = encode_mx(quant.codec, runs[r], scale);
      if (inside && has_row(r)) codes.store(quant.codec, by_row.y, first + r * step);
    }
  }

  uint32_t scales[kRun];
  if constexpr (kTile == Tile::kSquares) {
    float peak = 0;
#pragma unroll
    for (const Run<T>& run : runs) peak = larger_size(peak, run.peak());
    peak = peak_of_lanes(peak_of_lanes(peak, 1, kBlockLanes), kTileLanes, kWarpSize);
#pragma unroll
    for (uint32_t& scale : scales) scale = quant.rule(peak);
#pragma unroll
    for (int r = 0; r < kTileRuns; ++r) set_row_scale(r, scales[0]);
  } else {
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      uint32_t peaks = runs[0].word(i / 2);
#pragma unroll
      for (int r = 1; r < kTileRuns; ++r) peaks = larger_sizes<T>(peaks, runs[r].word(i / 2));
#pragma unroll
      for (int distance = kTileLanes; distance < kWarpSize; distance *= 2) {
        peaks = larger_sizes<T>(peaks, __shfl_xor_sync(kAllLanes, peaks, distance));
      }
      scales[i] = quant.rule(widen<T>(peaks, 0));
      scales[i + 1] = quant.rule(widen<T>(peaks, 1));
    }
  }
  if (!inside) return;

  Values factors;
#pragma unroll
  for (int i = 0; i < kRun; ++i) factors[i] = inverse_of_scale(scales[i]);
  // The lanes above one another have the same scales, and each stores its share.
#pragma unroll
  for (int i = 0; i < kRun; i += kLanesDown) {
    const uint32_t own = down < 2 ? (down == 0 ? scales[i] : scales[i + 1])
                                  : (down == 2 ? scales[i + 2] : scales[i + 3]);
    quant.column_scale(strip.index, column + i + down) = static_cast<uint8_t>(own);
  }
  const Codes kept = Codes::of<kRun>(quant.codec.bits, [&](int i) {
    return scales[i] == kNanScale ? 0 : (1U << quant.codec.bits) - 1;
  });
#pragma unroll
  for (int r = 0; r < kTileRuns; ++r) {
    Values values;
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = runs[r][i] * factors[i];
    Codes codes = encode_minifloats(quant.codec, values);
    codes.words[0] &= kept.words[0], codes.words[1] &= kept.words[1];
    if (has_row(r)) codes.store(quant.codec, quant.y, first + r * step);
  }
}

// Blocks of several rows with a kRatio scale, one for each block of threads.
constexpr int kLargeRuns = 8;

template <class T>
__global__ void __launch_bounds__(kThreads, 4) large_blocks(const BlockQuant quant) {
  const Blocks& blocks = quant.blocks;
  const auto across = static_cast<uint32_t>(blocks.across);
  const int lanes = static_cast<int>(blocks.width) / kRun, rows_at_once = kThreads / lanes;
  const int down = static_cast<int>(threadIdx.x) / lanes;
  const int64_t column = blockIdx.x % across * blocks.width + threadIdx.x % lanes * kRun;
  const Blocks::Strip strip = blocks.strip(blockIdx.x / across);
  const int rows_left = column < blocks.columns ? static_cast<int>(strip.rows) - down : 0;
  const int64_t first = (strip.first_row + down) * blocks.columns + column;
  const int64_t step = rows_at_once * blocks.columns;
  await_earlier_kernels();

  Run<T> runs[kLargeRuns];
#pragma unroll
  for (int r = 0; r < kLargeRuns; ++r) {
    if (r * rows_at_once < rows_left)
      runs[r].load(static_cast<const T*>(quant.x) + first + r * step);
  }
  float peak = 0;
#pragma unroll
  for (const Run<T>& run : runs) peak = larger_size(peak, run.peak());
  __shared__ float of_warps[kWarps];
  peak = peak_of_lanes(peak, 1, kWarpSize);
  if (lane_id() == 0) of_warps[warp_id()] = peak;
  __syncthreads();
  const float scale = peak_of_lanes(of_warps[lane_id() % kWarps], 1, kWarps) / quant.target;
  if (threadIdx.x == 0) quant.scales[blockIdx.x] = scale;

  const Divisor divisor(scale);
#pragma unroll
  for (int r = 0; r < kLargeRuns; ++r) {
    if (r * rows_at_once >= rows_left) return;
    encode_ratio(quant.codec, runs[r], divisor).store(quant.codec, quant.y, first + r * step);
  }
}

// A warp takes a block, or the two whose codes share bytes.
__host__ __device__ inline int blocks_per_warp(const BlockQuant& quant) {
  return quant.codec.bits == 4 && quant.blocks.width == 1 ? 2 : 1;
}

__global__ void __launch_bounds__(kThreads) any_blocks(const BlockQuant quant) {
  const Blocks& blocks = quant.blocks;
  const FloatArray x{const_cast<void*>(quant.x), quant.dtype};
  const int together = blocks_per_warp(quant), per_byte = 8 / quant.codec.bits;
  const int64_t index = (int64_t{blockIdx.x} * kWarps + warp_id()) * together;
  await_earlier_kernels();
  if (index >= blocks.matrices * blocks.strips * blocks.across) return;

  const Blocks::Strip strip = blocks.strip(index / blocks.across);
  const int64_t block = index % blocks.across, column = block * blocks.width;
  const int64_t bytes =
      max(min(together * blocks.width, blocks.columns - column), int64_t{0}) / per_byte;
  const auto element_of = [&](int64_t byte) {
    return (strip.first_row + byte / bytes) * blocks.columns + column + byte % bytes * per_byte;
  };
  float low = 0, high = 0;  // For the first value of each byte, and for the last.
  for (int64_t byte = lane_id(); byte < strip.rows * bytes; byte += kWarpSize) {
    low = larger_size(low, x[element_of(byte)]);
    high = larger_size(high, x[element_of(byte) + per_byte - 1]);
  }
  low = peak_of_lanes(together == 2 ? low : larger_size(low, high), 1, kWarpSize);
  high = peak_of_lanes(high, 1, kWarpSize);
  float factor = 0;
  if (lane_id() < together) {
    factor = quant.settle(strip, block + lane_id(), lane_id() == 0 ? low : high);
  }
  low = __shfl_sync(kAllLanes, factor, 0), high = __shfl_sync(kAllLanes, factor, together - 1);

  const auto scaled = [&](float value, float by) {
    value = quant.scale == Scale::kMx ? value * by : value / by;
    return isnan(value) ? 0 : value;
  };
  for (int64_t byte = lane_id(); byte < strip.rows * bytes; byte += kWarpSize) {
    const int64_t element = element_of(byte);
    const float values[] = {scaled(x[element], low), scaled(x[element + per_byte - 1], high)};
    quant.y[quant.codec.byte_of(element)] =
        static_cast<uint8_t>(encode_values(quant.codec, values).words[0]);
  }
}

// The fast kernels number their runs in 32 bits.
bool takes_vectors(const BlockQuant& quant) {
  const Blocks& blocks = quant.blocks;
  const int64_t padded = ceil_div(blocks.across * blocks.width, kOuterBlock) * kOuterBlock;
  return blocks.columns % kRun == 0 && aligned_to(16, quant.x, quant.y) &&
         blocks.matrices * blocks.strips < INT32_MAX / std::max<int64_t>(padded / kRun, 1);
}

template <class T>
void launch_along_rows(const BlockQuant& quant, cudaStream_t stream) {
  const Blocks& blocks = quant.blocks;
  auto* kernel = quant.scale == Scale::kMx      ? along_rows<T, Scale::kMx>
                 : quant.scale == Scale::kRatio ? along_rows<T, Scale::kRatio>
                                                : along_rows<T, Scale::kGiven>;
  int64_t pitch = (quant.scale == Scale::kGiven ? blocks.columns : blocks.across * blocks.width);
  if constexpr (sizeof(T) == 2) {
    if (quant.outer_scales != nullptr) {
      kernel = along_rows<T, Scale::kMx, true>;
      pitch = quant.outer_across() * kOuterBlock;
    }
  }
  const int64_t count = blocks.matrices * blocks.rows * (pitch / kRun);
  launch_grid(kernel, {ceil_div(count, kThreads * kRuns), kThreads}, stream, quant,
              static_cast<uint32_t>(pitch / kRun), static_cast<uint32_t>(count));
}

template <Tile kTile>
void launch_along_columns(const BlockQuant& quant, const BlockQuant& by_row, cudaStream_t stream) {
  const int64_t across = ceil_div(quant.blocks.columns, kTileColumns);
  launch_grid(quant.dtype == DType::kFloat16 ? along_columns<Float16, kTile>
                                             : along_columns<BFloat16, kTile>,
              {ceil_div(quant.blocks.matrices * quant.blocks.strips * across, kWarps), kThreads},
              stream, quant, by_row, static_cast<uint32_t>(across));
}

void launch_blocks(const BlockQuant& quant, cudaStream_t stream) {
  const Blocks& blocks = quant.blocks;
  const int64_t count = blocks.matrices * blocks.strips * blocks.across;
  const bool halves = takes_vectors(quant) && quant.dtype != DType::kFloat32;
  const bool by_lanes = std::has_single_bit(static_cast<uint64_t>(blocks.width)) &&
                        blocks.width >= kRun && blocks.width <= kRun * kWarpSize;
  if (blocks.height == 1 && by_lanes && takes_vectors(quant)) {
    dispatch_float(quant.dtype, [&]<class T>() { launch_along_rows<T>(quant, stream); });
  } else if (halves && quant.scale == Scale::kMx && blocks.height == kMxBlock) {
    blocks.width == 1 ? launch_along_columns<Tile::kColumns>(quant, quant, stream)
                      : launch_along_columns<Tile::kSquares>(quant, quant, stream);
  } else if (halves && quant.scale == Scale::kRatio && by_lanes &&
             blocks.height <= kThreads * kLargeRuns * kRun / blocks.width) {
    launch_grid(quant.dtype == DType::kFloat16 ? large_blocks<Float16> : large_blocks<BFloat16>,
                {count, kThreads}, stream, quant);
  } else {
    launch_grid(any_blocks, {ceil_div(count, kWarps * blocks_per_warp(quant)), kThreads}, stream,
                quant);
  }
}

void launch_dual_axis(const DualAxisQuant& quant, cudaStream_t stream) {
  if (takes_vectors(quant.along_columns) && aligned_to(16, quant.along_rows.y) &&
      quant.along_columns.dtype != DType::kFloat32) {
    return launch_along_columns<Tile::kColumnsAndRows>(quant.along_columns, quant.along_rows,
                                                       stream);
  }
  launch_blocks(quant.along_rows, stream);
  launch_blocks(quant.along_columns, stream);
}

// A thread takes kSize values: one, or a vector that lies within a block or has a block for each.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads) dequantize(const Dequantize kernel) {
  const Blocks& blocks = kernel.blocks;
  const int64_t element = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kSize;
  const int64_t row = element / blocks.columns, column = element - row * blocks.columns;
  await_earlier_kernels();
  if (row >= blocks.matrices * blocks.rows) return;

  const int64_t block = kernel.first_scale(row) + column / blocks.width;
  const float shared = kernel.scale_at(block);
  Pack<T, kSize>::of([&](int i) {
    return kernel.decode(kernel.code_at(element + i), hifloat8::kOnDevice.bits) *
           (blocks.width == 1 ? kernel.scale_at(block + i) : shared);
  }).store(static_cast<T*>(kernel.y) + element);
}

void launch_dequantize(const Dequantize& kernel, cudaStream_t stream) {
  const Blocks& blocks = kernel.blocks;
  const int64_t count = blocks.matrices * blocks.rows * blocks.columns;
  dispatch_float(kernel.dtype, [&]<class T>() {
    constexpr int kSize = kVectorSize<T>;
    const bool vectors = blocks.columns % kSize == 0 && aligned_to(16, kernel.y) &&
                         (blocks.width == 1 || blocks.width % kSize == 0);
    launch_grid(vectors ? dequantize<T, kSize> : dequantize<T, 1>,
                {ceil_div(count, kThreads * (vectors ? kSize : 1)), kThreads}, stream, kernel);
  });
}

}  // namespace block_kernels

ANYNPU_CUDA_KERNEL(BlockQuant, block_kernels::launch_blocks);
ANYNPU_CUDA_KERNEL(DualAxisQuant, block_kernels::launch_dual_axis);
ANYNPU_CUDA_KERNEL(Dequantize, block_kernels::launch_dequantize);

}  // namespace anynpu::ops
