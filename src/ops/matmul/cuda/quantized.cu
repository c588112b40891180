// Products with an integer weight, on any GPU from Ampere on. They are made for a few rows, where
// reading the weight is all the work: many small blocks stream it, and split the inputs. A second
// kernel adds their sums in a fixed order.

#include <algorithm>

#include "ops/matmul/cuda/integer_tiles.cuh"
#include "ops/matmul/quantized.h"

namespace anynpu::ops::integers {
namespace {

constexpr int kStreamThreads = kColumns / kWarpColumns * kWarpSize;
static_assert(kColumns == QuantizedMatmul::kGpuColumns && kDepth == QuantizedMatmul::kGpuDepth);

// One block's share: up to kRows rows, one tile of columns, and some steps along the inputs. The
// tensor cores compute the transposed product, so that rows come in eights.
template <class T, int kBits, int kRows>
class Share {
 public:
  static constexpr bool kIsInteger = std::is_same_v<T, int8_t>;
  using Sum = std::conditional_t<kIsInteger, int32_t, float>;
  using Places = Tile<kBits>;

  static constexpr int kRowBytes = kDepth * sizeof(T);
  static constexpr int kRowsOffset = Places::kBytes + (kIsInteger ? 0 : kParameterBytes);
  static constexpr int kStageBytes = kRowsOffset + kRows * kRowBytes;
  static constexpr int kStages = kBits == 4 ? 4 : 3;

  __device__ Share(const QuantizedMatmul& product, int row, int column)
      : product_(product), row_(row), rows_(min(kRows, product.rows - row)), column_(column) {}

  __device__ __forceinline__ void start_step(int input, uint32_t stage) const {
    const IntegerWeight& weight = product_.weight;
    const auto bytes = [](int values) { return values / (8 / kBits); };
    if (weight.transposed) {
      start_matrix<kColumns, Places::kColumnBytes>(
          weight.data, weight.stride, {column_, product_.outputs},
          {bytes(input), bytes(product_.inputs)},
          [&](int row, int piece) { return stage + Places::transposed(row, piece); });
    } else {
      start_matrix<kDepth, kColumns * kBits / 8>(
          weight.data, weight.stride, {input, product_.inputs},
          {bytes(column_), bytes(product_.outputs)},
          [&](int row, int piece) { return stage + Places::plain(row, piece); });
    }
    constexpr int kSize = sizeof(T);
    start_matrix<kRows, kRowBytes>(
        product_.x, product_.x_stride, {row_, product_.rows},
        {input * kSize, product_.inputs * kSize},
        [&](int row, int piece) { return stage + kRowsOffset + swizzled<kRowBytes>(row, piece); });
    if constexpr (!kIsInteger) start_parameters(input, stage + Places::kBytes);
  }

  template <bool kTransposed>
  __device__ __forceinline__ void add_step(uint32_t stage) {
    if constexpr (kIsInteger) {
      Weights weights;  // Here each instruction takes a whole chunk.
#pragma unroll
      for (int i = 0; i < 2 * kChunks; ++i) {
        const int chunk = i / 2, piece = 2 * warp_id() + i % 2;
        if constexpr (kTransposed) {
          const int matrix = lane_id() / 8, column = 16 * piece + lane_id() % 8 * 2 + matrix % 2;
          load_matrices(weights[chunk][i % 2],
                        stage + Places::transposed(column, 2 * chunk + matrix / 2));
        } else {
          load_turned(weights[chunk][i % 2],
                      stage + piece / 8 * Places::kPanelBytes + chunk * kChunkDepth * 128,
                      piece % 8);
        }
      }
      multiply(weights, stage, 0);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const Chunk<T, kBits, kTransposed> values(stage, warp_id(), chunk,
                                                  product_.weight.offset != nullptr);
        Weights weights;
        values.expand(0, weights[0]);
        values.expand(1, weights[1]);
        multiply(weights, stage, 4 * chunk);
      }
    }
  }

  __device__ __forceinline__ void write(int part) const {
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const int column = column_ + warp_id() * kWarpColumns +
                         Places::column_of(operand, product_.weight.transposed);
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        const int row = i / 2 * 8 + lane_column() + i % 2;
        const Sum* own = sums_[operand] + i / 2 * 4 + i % 2;
        if (row >= rows_ || column >= product_.outputs) continue;
        const int64_t place =
            (int64_t{part} * product_.rows + row_ + row) * product_.outputs + column;
        *reinterpret_cast<uint2*>(product_.sums + place) = {bit_cast<uint32_t>(own[0]),
                                                            bit_cast<uint32_t>(own[2])};
      }
    }
  }

 private:
  using Weights = uint32_t[2][2][4];  // For two instructions in turn, both operands.

  struct Span {
    int first, end;
  };

  // What lies after the ends is zero.
  template <int kHeight, int kBytes, class Target>
  static __device__ __forceinline__ void start_matrix(const void* data, int64_t stride, Span rows,
                                                      Span bytes, const Target& target) {
    constexpr int kPieces = kBytes / kPieceBytes, kRowsAtOnce = kStreamThreads / kPieces;
    const int piece = threadIdx.x % kPieces, byte = bytes.first + piece * kPieceBytes;
#pragma unroll
    for (int first = 0; first < kHeight; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / kPieces;
      if (kRowsAtOnce > kHeight && row >= kHeight) break;
      const bool exists = rows.first + row < rows.end && byte < bytes.end;
      start_copy(target(row, piece),
                 static_cast<const char*>(data) + (exists ? (rows.first + row) * stride + byte : 0),
                 exists);
    }
  }

  // By the last warps, which have the fewest rows of x to copy.
  __device__ void start_parameters(int input, uint32_t target) const {
    const IntegerWeight& weight = product_.weight;
    const int row = kStreamThreads / kWarpSize - 1 - warp_id();
    const auto* values = static_cast<const T*>(row < kChunks ? weight.scale : weight.offset);
    if (row >= 2 * kChunks || values == nullptr) return;
    const uint32_t run =
        static_cast<uint32_t>(min(input + row % kChunks * kChunkDepth, product_.inputs - 1)) /
        weight.run;
    const int column = column_ + lane_id() * (kPieceBytes / 2);
    const bool exists = column < product_.outputs;
    start_copy(target + row * kParameterRowBytes + lane_id() * kPieceBytes,
               values + (exists ? int64_t{run} * product_.outputs + column : 0), exists);
  }

  // By the four pieces of each row from `piece` on.
  __device__ __forceinline__ void multiply(const Weights& weights, uint32_t stage, int piece) {
#pragma unroll
    for (int row = 0; row < kRows; row += 8) {
      if (row > 0 && row >= rows_) break;
      uint32_t x[4];
      load_matrices(
          x, stage + kRowsOffset + swizzled<kRowBytes>(row + lane_id() % 8, piece + lane_id() / 8));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        add_product<T>(sums_[i % 2] + row / 2, weights[i / 2][i % 2], x + i / 2 * 2);
      }
    }
  }

  const QuantizedMatmul& product_;
  int row_, rows_, column_;
  Sum sums_[2][kRows / 2] = {};
};

template <class T, int kBits, int kRows>
__global__ void __launch_bounds__(kStreamThreads, kRows <= 16 ? 3 : 2)
    stream_weight(const __grid_constant__ QuantizedMatmul product, int parts) {
  using Own = Share<T, kBits, kRows>;
  extern __shared__ __align__(128) unsigned char stream_memory[];
  const int row_tiles = (product.rows + kRows - 1) / kRows;
  const int column_tiles = (product.outputs + kColumns - 1) / kColumns;
  const int block = static_cast<int>(blockIdx.x), part = block / row_tiles / column_tiles;
  const int steps = (product.inputs + kDepth - 1) / kDepth;
  const int begin = part * steps / parts, end = (part + 1) * steps / parts;
  Own share(product, block % row_tiles * kRows, block / row_tiles % column_tiles * kColumns);
  const auto stage_at = [&](int stage) {
    return shared_address(stream_memory) + stage * Own::kStageBytes;
  };
  await_earlier_kernels();
  admit_next_kernel();

  constexpr int kAhead = Own::kStages - 1;
#pragma unroll 1
  for (int step = begin - kAhead, filled = 0; step < end; ++step) {
    const int next = filled == kAhead ? 0 : filled + 1;
    if (step >= begin) {
      await_copies<kAhead - 1>();
      __syncthreads();
    }
    if (step + kAhead < end) share.start_step((step + kAhead) * kDepth, stage_at(filled));
    end_batch_of_copies();
    filled = next;
    if (step < begin) continue;
    if (product.weight.transposed) {
      share.template add_step<true>(stage_at(next));
    } else {
      share.template add_step<false>(stage_at(next));
    }
  }
  share.write(part);
}

template <class Sum>
__global__ void finish_sums(const __grid_constant__ QuantizedMatmul product, int parts) {
  const int64_t count = int64_t{product.rows} * product.outputs;
  const int column_blocks = (product.outputs + kColumns - 1) / kColumns;
  const int row = blockIdx.x / column_blocks,
            column = blockIdx.x % column_blocks * kColumns + threadIdx.x;
  await_earlier_kernels();
  admit_next_kernel();
  if (column >= product.outputs) return;
  // Unsigned integers wrap, as the tensor cores' sums do.
  using Total = std::conditional_t<std::is_integral_v<Sum>, uint32_t, float>;
  const uint32_t* own = product.sums + int64_t{row} * product.outputs + column;
  Total total = 0;
#pragma unroll 8
  for (int part = 0; part < parts; ++part) total += bit_cast<Total>(own[part * count]);
  product.result(row, column, static_cast<Sum>(total));
}

template <class T, int kBits>
void launch_streamed(const QuantizedMatmul& product, int parts, cudaStream_t stream) {
  const int64_t column_tiles = ceil_div(product.outputs, kColumns);
  const auto launch = [&]<int kRows> {
    using Own = Share<T, kBits, kRows>;
    constexpr size_t kBytes = Own::kStages * Own::kStageBytes;
    allow_shared_bytes(stream_weight<T, kBits, kRows>, kBytes);
    launch_grid(stream_weight<T, kBits, kRows>,
                {ceil_div(product.rows, kRows) * column_tiles * parts, kStreamThreads, kBytes},
                stream, product, parts);
    launch_grid(finish_sums<typename Own::Sum>, {product.rows * column_tiles, kColumns}, stream,
                product, parts);
  };
  if (product.rows <= 16) return launch.template operator()<16>();
  launch.template operator()<QuantizedMatmul::kGpuRows>();
}

void launch_in_parts(const QuantizedMatmul& product, int parts, cudaStream_t stream) {
  if (product.dtype == DType::kInt8) return launch_streamed<int8_t, 8>(product, parts, stream);
  dispatch_half(product.dtype, [&]<class T> {
    if (product.weight.bits == 4) return launch_streamed<T, 4>(product, parts, stream);
    launch_streamed<T, 8>(product, parts, stream);
  });
}

void launch_quantized(const QuantizedMatmul& product, cudaStream_t stream) {
  launch_in_parts(product, product.parts(), stream);
}

ANYNPU_CUDA_KERNEL(QuantizedMatmul, launch_quantized);

}  // namespace
}  // namespace anynpu::ops::integers
