// Products with an integer weight, on any GPU from Ampere on. They are made for a few rows, where
// reading the weight is all the work: many small blocks stream it, and split the inputs. A second
// kernel adds their sums in a fixed order.

#include <algorithm>

#include "ops/matmul/cuda/integer_tiles.cuh"
#include "ops/matmul/quantized.h"

namespace anynpu::ops::integers {
namespace {

constexpr int kStreamThreads = kColumns / kWarpColumns * kWarpSize;
constexpr int kFewRows = 16;
static_assert(kColumns == QuantizedMatmul::kGpuColumns && kDepth == QuantizedMatmul::kGpuDepth);

// A thread's part in copying tiles of kHeight rows of kBytes, one after the other. What lies
// outside the matrix is zero.
template <int kHeight, int kBytes>
class TileCopier {
 public:
  static constexpr int kPieces = kBytes / kPieceBytes, kRowsAtOnce = kStreamThreads / kPieces;

  struct Span {
    int first, end;
  };

  // `place(row, piece)` is where a piece goes in a stage.
  template <class Place>
  __device__ TileCopier(const void* data, int64_t stride, Span rows, Span bytes,
                        const Place& place) {
    const int row = threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
    source_ = static_cast<const char*>(data) + (rows.first + row) * stride + bytes.first +
              piece * kPieceBytes;
    target_ = place(row, piece);
    rows_left_ = rows.end - rows.first - row;
    bytes_left_ = bytes.end - bytes.first - piece * kPieceBytes;
  }

  // The next tile lies below this one, or else to its right.
  template <bool kMovesDown>
  __device__ __forceinline__ void start(uint32_t stage, int64_t stride) {
    if (kRowsAtOnce > kHeight && threadIdx.x >= kHeight * kPieces) return;
#pragma unroll
    for (int row = 0; row < kHeight; row += kRowsAtOnce) {
      start_copy(stage + target_ + row * std::min(kBytes, 128), source_ + row * stride,
                 row < rows_left_ && bytes_left_ > 0);
    }
    source_ += kMovesDown ? kHeight * stride : kBytes;
    (kMovesDown ? rows_left_ : bytes_left_) -= kMovesDown ? kHeight : kBytes;
  }

 private:
  const char* source_;
  uint32_t target_;
  int rows_left_, bytes_left_;
};

// Likewise for scales and offsets, by the last warps, which have the fewest rows of x to copy.
class ParameterCopier {
 public:
  __device__ ParameterCopier(const QuantizedMatmul& product, int input, int column) {
    const IntegerWeight& weight = product.weight;
    const int row = kStreamThreads / kWarpSize - 1 - warp_id();
    const void* values = row < kChunks ? weight.scale : row < 2 * kChunks ? weight.offset : nullptr;
    if (values == nullptr) return;
    input += row % kChunks * kChunkDepth;
    column += lane_id() * (kPieceBytes / 2);
    source_ = static_cast<const uint16_t*>(values) + int64_t{input / weight.run} * product.outputs +
              column;
    target_ = row * kParameterRowBytes + lane_id() * kPieceBytes;
    within_run_ = input % weight.run;
    inputs_left_ = column < product.outputs ? product.inputs - input : 0;
  }

  __device__ __forceinline__ void start(const QuantizedMatmul& product, uint32_t parameters) {
    if (source_ == nullptr) return;
    start_copy(parameters + target_, source_, inputs_left_ > 0);
    inputs_left_ -= kDepth;
#pragma unroll 1
    for (within_run_ += kDepth; within_run_ >= product.weight.run;
         within_run_ -= product.weight.run) {
      source_ += product.outputs;
    }
  }

 private:
  const uint16_t* source_ = nullptr;
  uint32_t target_;
  int within_run_, inputs_left_;
};

// One block's share: up to kRows rows, one tile of columns, and some steps along the inputs. The
// tensor cores compute the transposed product, so that rows come in eights.
template <class T, int kBits, bool kTransposed, int kRows>
class Share {
 public:
  static constexpr bool kIsInteger = std::is_same_v<T, int8_t>;
  using Sum = std::conditional_t<kIsInteger, int32_t, float>;
  using Places = Tile<kBits>;

  static constexpr int kSize = sizeof(T), kRowBytes = kDepth * kSize;
  static constexpr int kRowsOffset = Places::kBytes + (kIsInteger ? 0 : kParameterBytes);
  static constexpr int kStageBytes = kRowsOffset + kRows * kRowBytes;
  static constexpr int kStages = kBits == 4 || kRows == kFewRows ? 4 : 3;

  __device__ Share(const QuantizedMatmul& product, int row, int column, int input)
      : product_(product),
        row_(row),
        rows_(min(kRows, product.rows - row)),
        column_(column),
        weights_(weight_copier(product, column, input)),
        x_(product.x, product.x_stride, {row, product.rows},
           {input * kSize, product.inputs * kSize},
           [](int row, int piece) { return kRowsOffset + swizzled<kRowBytes>(row, piece); }),
        parameters_(product, input, column) {}

  __device__ __forceinline__ void start_step(uint32_t stage) {
    weights_.template start<!kTransposed>(stage, product_.weight.stride);
    x_.template start<false>(stage, product_.x_stride);
    if constexpr (!kIsInteger) parameters_.start(product_, stage + Places::kBytes);
  }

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
      product_.weight.offset != nullptr ? add_expanded<true>(stage) : add_expanded<false>(stage);
    }
  }

  __device__ __forceinline__ void write(int part) const {
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const int column =
          column_ + warp_id() * kWarpColumns + Places::column_of(operand, kTransposed);
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        const int row = i / 2 * 8 + lane_column() + i % 2;
        const Sum* own = sums_[operand] + i / 2 * 4 + i % 2;
        if (row >= rows_ || column >= product_.outputs) continue;
        const int64_t place =
            (int64_t{part} * product_.rows + row_ + row) * product_.outputs + column;
        const uint2 pair{bit_cast<uint32_t>(own[0]), bit_cast<uint32_t>(own[2])};
        if (product_.outputs % 2 == 0) {
          *reinterpret_cast<uint2*>(product_.sums + place) = pair;
          continue;
        }
        product_.sums[place] = pair.x;
        if (column + 1 < product_.outputs) product_.sums[place + 1] = pair.y;
      }
    }
  }

 private:
  using Weights = uint32_t[2][2][4];  // For two instructions in turn, both operands.

  using WeightCopier =
      TileCopier<kTransposed ? kColumns : kDepth, (kTransposed ? kDepth : kColumns) * kBits / 8>;

  static __device__ WeightCopier weight_copier(const QuantizedMatmul& product, int column,
                                               int input) {
    constexpr int kInByte = 8 / kBits;
    const IntegerWeight& weight = product.weight;
    if constexpr (kTransposed) {
      return {weight.data,
              weight.stride,
              {column, product.outputs},
              {input / kInByte, product.inputs / kInByte},
              [](int row, int piece) { return Places::transposed(row, piece); }};
    } else {
      return {weight.data,
              weight.stride,
              {input, product.inputs},
              {column / kInByte, product.outputs / kInByte},
              [](int row, int piece) { return Places::plain(row, piece); }};
    }
  }

  template <bool kHasOffset>
  __device__ __forceinline__ void add_expanded(uint32_t stage) {
    using Values = Chunk<T, kBits, kTransposed, kHasOffset>;
    const Values chunks[] = {{stage, warp_id(), 0}, {stage, warp_id(), 1}};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Weights weights;
      chunks[chunk].expand(0, weights[0]);
      chunks[chunk].expand(1, weights[1]);
      multiply(weights, stage, 4 * chunk);
    }
  }

  // By the four pieces of each row from `piece` on.
  __device__ __forceinline__ void multiply(const Weights& weights, uint32_t stage, int piece) {
#pragma unroll
    for (int row = 0; row < kRows; row += 8) {
      if (row >= 16 && row % 16 == 0 && row >= rows_) break;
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
  WeightCopier weights_;
  TileCopier<kRows, kRowBytes> x_;
  ParameterCopier parameters_;
  Sum sums_[2][kRows / 2] = {};
};

template <class T, int kBits, bool kTransposed, int kRows>
__global__ void __launch_bounds__(kStreamThreads, 2)
    stream_weight(const __grid_constant__ QuantizedMatmul product, int parts) {
  using Own = Share<T, kBits, kTransposed, kRows>;
  extern __shared__ __align__(128) unsigned char stream_memory[];
  const int row_tiles = (product.rows + kRows - 1) / kRows;
  const int column_tiles = (product.outputs + kColumns - 1) / kColumns;
  const int block = static_cast<int>(blockIdx.x), part = block / row_tiles / column_tiles;
  const int steps = (product.inputs + kDepth - 1) / kDepth;
  const int begin = part * steps / parts, end = (part + 1) * steps / parts;
  Own share(product, block % row_tiles * kRows, block / row_tiles % column_tiles * kColumns,
            begin * kDepth);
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
    if (step + kAhead < end) share.start_step(stage_at(filled));
    end_batch_of_copies();
    filled = next;
    if (step >= begin) share.add_step(stage_at(next));
  }
  share.write(part);
}

// A thread takes kRows rows of one column, and so reads the column's factors once.
template <class Sum, int kRows>
__global__ void finish_sums(const __grid_constant__ QuantizedMatmul product, int parts) {
  const int64_t count = int64_t{product.rows} * product.outputs;
  const int column_blocks = (product.outputs + kColumns - 1) / kColumns;
  const int first = blockIdx.x / column_blocks * kRows,
            column = blockIdx.x % column_blocks * kColumns + threadIdx.x;
  await_earlier_kernels();
  admit_next_kernel();
  if (column >= product.outputs) return;
  // Unsigned integers wrap, as the tensor cores' sums do.
  using Total = std::conditional_t<std::is_integral_v<Sum>, uint32_t, float>;
  Total totals[kRows] = {};
  const uint32_t* own = product.sums + int64_t{first} * product.outputs + column;
  const SumsToResult::Column factors = product.result.factors_of(column);
#pragma unroll(kRows == 1 ? 8 : 4)
  for (int part = 0; part < parts; ++part, own += count) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // Every load is made, so that none waits for another.
      totals[row] += bit_cast<Total>(
          __ldcg(own + int64_t{min(row, product.rows - 1 - first)} * product.outputs));
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (first + row < product.rows)
      product.result(first + row, column, static_cast<Sum>(totals[row]), factors);
  }
}

template <class Sum>
void launch_finish(const QuantizedMatmul& product, int parts, cudaStream_t stream) {
  constexpr int kRows = 8, kFewBlocks = 1024;
  const int64_t column_blocks = ceil_div(product.outputs, kColumns);
  const bool few = product.rows * column_blocks <= kFewBlocks;
  launch_grid(few ? finish_sums<Sum, 1> : finish_sums<Sum, kRows>,
              {ceil_div(product.rows, few ? 1 : kRows) * column_blocks, kColumns}, stream, product,
              parts);
}

template <class T, int kBits>
void launch_streamed(const QuantizedMatmul& product, cudaStream_t stream) {
  const int parts = product.parts();
  const int64_t column_tiles = ceil_div(product.outputs, kColumns);
  const auto launch = [&]<bool kTransposed, int kRows> {
    using Own = Share<T, kBits, kTransposed, kRows>;
    constexpr size_t kBytes = Own::kStages * Own::kStageBytes;
    allow_shared_bytes(stream_weight<T, kBits, kTransposed, kRows>, kBytes);
    launch_grid(stream_weight<T, kBits, kTransposed, kRows>,
                {ceil_div(product.rows, kRows) * column_tiles * parts, kStreamThreads, kBytes},
                stream, product, parts);
    launch_finish<typename Own::Sum>(product, parts, stream);
  };
  const auto launch_lying = [&]<bool kTransposed> {
    if (product.rows <= kFewRows) return launch.template operator()<kTransposed, kFewRows>();
    launch.template operator()<kTransposed, QuantizedMatmul::kGpuRows>();
  };
  if (product.weight.transposed) return launch_lying.template operator()<true>();
  launch_lying.template operator()<false>();
}

void launch_quantized(const QuantizedMatmul& product, cudaStream_t stream) {
  if (product.dtype == DType::kInt8) return launch_streamed<int8_t, 8>(product, stream);
  dispatch_half(product.dtype, [&]<class T> {
    if (product.weight.bits == 4) return launch_streamed<T, 4>(product, stream);
    launch_streamed<T, 8>(product, stream);
  });
}

ANYNPU_CUDA_KERNEL(QuantizedMatmul, launch_quantized);

}  // namespace
}  // namespace anynpu::ops::integers
