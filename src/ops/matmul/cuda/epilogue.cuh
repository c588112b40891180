#pragma once

#include "ops/matmul/cuda/operands.cuh"

// From a consumer's sums to memory. They are rounded and turned in shared memory, a chunk of rows
// at a time, so that each thread then holds eight neighbouring columns.
namespace anynpu::ops::product {

inline constexpr int kPieceValues = 8;
inline constexpr int kChunkPieces = kConsumerColumns / kPieceValues;

// The part of a tile that one consumer writes.
struct Part {
  int consumer;
  int64_t row;  // Among all rows of the result.
  int rows;
  int column;
};

__device__ inline uint4& piece_of(Chunk& chunk, int row, int piece) {
  return chunk[row][piece ^ (row % 8)];
}

template <class T>
struct Eight {
  float values[kPieceValues];

  Eight() = default;
  __device__ explicit Eight(uint4 piece) {
    const uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) {
      values[i] =
          static_cast<float>(bit_cast<T>(static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)));
    }
  }

  __device__ float& operator[](int i) { return values[i]; }
  __device__ uint4 rounded() const {
    const auto pair = [&](int i) { return rounded_pair<T>(values[i], values[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

__device__ inline uint4& piece_at(void* matrix, int64_t index) {
  return *reinterpret_cast<uint4*>(static_cast<uint16_t*>(matrix) + index);
}

// The special function unit bounds the epilogue. Its tanh has 11 bits, which is enough for
// bfloat16.
template <class T>
__device__ float sigmoid(float x) {
  if constexpr (std::is_same_v<T, Float16>) return __fdividef(1, 1 + __expf(-x));
  float tanh = x * 0.5F;
  asm("tanh.approx.f32 %0, %0;" : "+f"(tanh));
  return fmaf(tanh, 0.5F, 0.5F);
}

// A thread's sums as pairs of 16-bit values, which leaves half its registers to the epilogue. Two
// pairs hold four sums: by column, or if the thread's columns are neighbours, by row.
template <int kRows>
struct Rounded {
  uint32_t pairs[2][kRows / 4];

  // `value(panel, i)` gives a sum, and `round` a pair.
  template <class Value, class Round>
  __device__ __forceinline__ void set(bool neighbours, const Value& value, const Round& round) {
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4) {
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        const float second = value(panel, i + 1), third = value(panel, i + 2);
        pairs[panel][i / 2] = round(value(panel, i), neighbours ? third : second);
        pairs[panel][i / 2 + 1] = round(neighbours ? second : third, value(panel, i + 3));
      }
    }
  }

  __device__ __forceinline__ void stage(int first_row, const OwnColumns& columns,
                                        Chunk& chunk) const {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const int piece = panel * kChunkPieces / 2 + warp_id() % kGroupWarps * 2;
#pragma unroll
      for (int row = 0; row < kChunkRows; row += 16) {
        const uint32_t* own = pairs[panel] + (first_row + row) / 4;
        if (columns.neighbours) {
          const int column = columns.of(panel, 0);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            uint4& target =
                piece_of(chunk, row + i / 2 * 8 + i % 2 + lane_column(), column / kPieceValues);
            reinterpret_cast<uint32_t*>(&target)[column % kPieceValues / 2] = own[i];
          }
        } else {
          const int matrix = lane_id() / 8;
          hopper::store_transposed(
              &piece_of(chunk, row + matrix / 2 * 8 + lane_id() % 8, piece + matrix % 2),
              {own[0], own[1], own[2], own[3]});
        }
      }
    }
  }

  // Calls `write(first_row)` with each chunk in place.
  template <class Write>
  __device__ __forceinline__ void for_each_chunk(const Part& part, const OwnColumns& columns,
                                                 Chunk& chunk, const Write& write) const {
#pragma unroll 1
    for (int first = 0; first < part.rows; first += kChunkRows) {
      sync_warpgroup(1 + part.consumer);
#pragma unroll
      for (int row = 0; row < kRows; row += kChunkRows) {
        if (row == first) stage(row, columns, chunk);
      }
      sync_warpgroup(1 + part.consumer);
      write(first);
    }
  }
};

// Calls `visit(number, row, piece, exists)` for a thread's share of the first kPieces pieces of
// each row of a chunk.
template <int kPieces, class Visit>
__device__ __forceinline__ void for_own_pieces(const Part& part, int first, int width,
                                               const Visit& visit) {
  constexpr int kRowsTogether = kGroupThreads / kPieces;
  const int piece = thread_in_group() % kPieces;
#pragma unroll
  for (int i = 0; i < kChunkRows / kRowsTogether; ++i) {
    const int row = i * kRowsTogether + thread_in_group() / kPieces;
    visit(i, row, piece, first + row < part.rows && part.column + piece * kPieceValues < width);
  }
}

__device__ inline void write_plain(const Part& part, int first, Chunk& chunk, void* y, int width) {
  for_own_pieces<kChunkPieces>(part, first, width, [&](int, int row, int piece, bool exists) {
    const uint4 values = piece_of(chunk, row, piece);
    const int64_t index = (part.row + first + row) * width + part.column + piece * kPieceValues;
    if (exists) piece_at(y, index) = values;
  });
}

template <class T>
__device__ void write_swiglu(const GroupedMatmul& product, const Part& part, int first,
                             Chunk& chunk) {
  constexpr int kPieces = kChunkPieces / 2;
  const int width = product.outputs;
  for_own_pieces<kPieces>(part, first, width, [&](int, int row, int piece, bool exists) {
    const uint4 gates = piece_of(chunk, row, piece), ups = piece_of(chunk, row, piece + kPieces);
    const int64_t start = (part.row + first + row) * width;
    const int column = part.column + piece * kPieceValues;
    if (exists && product.hidden != nullptr) {
      piece_at(product.hidden, 2 * start + column) = gates;
      piece_at(product.hidden, 2 * start + width + column) = ups;
    }
    Eight<T> gate(gates), up(ups);
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) gate[i] = gate[i] * sigmoid<T>(gate[i]) * up[i];
    if (exists) piece_at(product.y, start + column) = gate.rounded();
  });
}

// Each thread reads its share of `hidden` one chunk ahead.
template <class T>
class SwiGluGradWriter {
 public:
  __device__ SwiGluGradWriter(const GroupedMatmul& product, const Part& part)
      : product_(product), part_(part) {
    for_own_pieces<kChunkPieces>(part, 0, product.outputs, [&](int i, int row, int piece, bool) {
      read(ahead_[i], row, piece);
    });
  }

  __device__ __forceinline__ void write(int first, Chunk& chunk) {
    const int width = product_.outputs;
    for_own_pieces<kChunkPieces>(
        part_, first, width, [&](int number, int row, int piece, bool exists) {
          Eight<T> grad(piece_of(chunk, row, piece));
          Eight<T> gate(ahead_[number].gates), up(ahead_[number].ups);
          const float prob = ahead_[number].prob;
          read(ahead_[number], first + kChunkRows + row, piece);
          float dot = 0;
#pragma unroll
          for (int i = 0; i < kPieceValues; ++i) {
            const float open = sigmoid<T>(gate[i]), silu = gate[i] * open, value = silu * up[i];
            const float weighted = grad[i] * prob;
            dot = fmaf(grad[i], value, dot);
            gate[i] = weighted * up[i] * fmaf(silu, 1 - open, open);
            up[i] = weighted * silu;
            grad[i] = value * prob;
          }
          const int64_t place = part_.row + first + row, start = place * width;
          const int column = part_.column + piece * kPieceValues;
          if (exists) {
            piece_at(product_.hidden_grad, 2 * start + column) = gate.rounded();
            piece_at(product_.hidden_grad, 2 * start + width + column) = up.rounded();
            piece_at(product_.y, start + column) = grad.rounded();
          }
          if (!exists) dot = 0;
#pragma unroll
          for (int distance = kChunkPieces / 2; distance > 0; distance /= 2) {
            dot += __shfl_xor_sync(kAllLanes, dot, distance);
          }
          static_assert(GroupedMatmul::kDotColumns == kConsumerColumns);
          const int64_t dots = int64_t{part_.column / kConsumerColumns} * product_.groups.rows;
          if (exists && piece == 0) product_.dots[dots + place] = dot;
        });
  }

 private:
  struct Inputs {
    uint4 gates, ups;
    float prob;
  };

  // What lies outside the part is never used, so its nearest piece serves.
  __device__ void read(Inputs& inputs, int row, int piece) const {
    const int width = product_.outputs;
    const int64_t place = part_.row + std::min(row, part_.rows - 1);
    const int column = std::min(part_.column + piece * kPieceValues, width - kPieceValues);
    inputs = {piece_at(product_.hidden, 2 * place * width + column),
              piece_at(product_.hidden, (2 * place + 1) * width + column), product_.probs[place]};
  }

  const GroupedMatmul& product_;
  const Part& part_;
  Inputs ahead_[kChunkRows * kChunkPieces / kGroupThreads];
};

template <int kRows>
__device__ void load_factors(const GroupedMatmul& product, int group, const Part& part,
                             Factors<kRows>& factors) {
  const int own = thread_in_group();
  const bool exists = part.column + own < product.outputs;
  const int64_t index = int64_t{group} * product.outputs + part.column + own;
  factors.sum_bias[own] = exists && product.sum_bias != nullptr ? product.sum_bias[index] : 0;
  factors.scale[own] = exists && product.scale ? product.scale[index] : 1;
  factors.bias[own] = exists && product.bias ? product.bias[index] : 0;
  for (int row = own; row < part.rows; row += kGroupThreads) {
    factors.row_scale[row] = product.row_scale != nullptr ? product.row_scale[part.row + row] : 1;
  }
}

// For value `i` of a panel.
template <class Sum, int kRows>
__device__ __forceinline__ float with_factors(Sum sum, const Factors<kRows>& factors, int panel,
                                              int i, const OwnColumns& columns) {
  using Places = Accumulator<kRows>;
  const int column = columns.of(panel, Places::half(i));
  if constexpr (std::is_integral_v<Sum>) sum += factors.sum_bias[column];
  const auto value = static_cast<float>(
      static_cast<std::conditional_t<std::is_integral_v<Sum>, int32_t, float>>(sum));
  return fmaf(value * factors.scale[column], factors.row_scale[Places::column(i) + lane_column()],
              factors.bias[column]);
}

}  // namespace anynpu::ops::product
