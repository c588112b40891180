#pragma once

#include "ops/matmul/cuda/rounded.cuh"

// What is done to a product before it is stored.
namespace anynpu::ops::product {

inline constexpr int kChunkPieces = 2 * kBoxPieces;

template <class T>
__device__ float half_of(uint32_t pair, int half) {
  return static_cast<float>(bit_cast<T>(static_cast<uint16_t>(pair >> half * 16)));
}

template <class T>
struct Eight {
  float values[kPieceValues];

  Eight() = default;
  __device__ explicit Eight(uint4 piece) {
    const uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i) values[i] = half_of<T>(pairs[i / 2], i % 2);
  }

  __device__ float& operator[](int i) { return values[i]; }
  __device__ uint4 rounded() const {
    const auto pair = [&](int i) { return rounded_pair<T>(values[i], values[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

// The special function unit bounds the epilogue. Its tanh has 11 bits, which is enough for
// bfloat16.
template <class T>
__device__ float sigmoid(float x) {
  if constexpr (std::is_same_v<T, Float16>) return __fdividef(1, 1 + __expf(-x));
  float tanh = x * 0.5F;
  asm("tanh.approx.f32 %0, %0;" : "+f"(tanh));
  return fmaf(tanh, 0.5F, 0.5F);
}

// The first panel has the gates, and gets the result.
template <class T, int kRows>
__device__ __forceinline__ void apply_swiglu(Rounded<kRows>& rounded, int rows) {
#pragma unroll
  for (int i = 0; i < kRows / 4; ++i) {
    if (i % (kBoxRows / 4) == 0 && 4 * i >= rows) break;
    const auto value = [&](int half) {
      const float gate = half_of<T>(rounded.pairs[0][i], half);
      return gate * sigmoid<T>(gate) * half_of<T>(rounded.pairs[1][i], half);
    };
    rounded.pairs[0][i] = rounded_pair<T>(value(0), value(1));
  }
}

// Calls `visit(number, row, piece, exists)` for a thread's share of a chunk: the two boxes of some
// rows.
template <class Visit>
__device__ __forceinline__ void for_own_pieces(const Part& part, int first, int width,
                                               const Visit& visit) {
  constexpr int kRowsTogether = kGroupThreads / kChunkPieces;
  const int piece = thread_in_group() % kChunkPieces;
#pragma unroll
  for (int i = 0; i < kBoxRows / kRowsTogether; ++i) {
    const int row = i * kRowsTogether + thread_in_group() / kChunkPieces;
    visit(i, row, piece, first + row < part.rows && part.column + piece * kPieceValues < width);
  }
}

// Each thread reads its share of `hidden` one chunk ahead.
template <class T>
class SwiGluGradWriter {
 public:
  __device__ SwiGluGradWriter(const GroupedMatmul& product, const Part& part)
      : product_(product), part_(part) {
    for_own_pieces(part, 0, product.outputs,
                   [&](int i, int row, int piece, bool) { read(ahead_[i], row, piece); });
  }

  __device__ __forceinline__ void write(int first, Box* chunk) {
    const int width = product_.outputs;
    for_own_pieces(part_, first, width, [&](int number, int row, int piece, bool exists) {
      Eight<T> grad(piece_of(chunk[piece / kBoxPieces], row, piece % kBoxPieces));
      Eight<T> gate(ahead_[number].gates), up(ahead_[number].ups);
      const float prob = ahead_[number].prob;
      read(ahead_[number], first + kBoxRows + row, piece);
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
  Inputs ahead_[kBoxRows * kChunkPieces / kGroupThreads];
};

// A thread's share of a tile's factors. Nothing waits for their loads before publish().
template <int kRows>
class OwnFactors {
 public:
  __device__ __forceinline__ void load(const GroupedMatmul& product, int group, const Part& part) {
    const int own = thread_in_group();
    const int64_t index =
        int64_t{group} * product.outputs + std::min(part.column + own, product.outputs - 1);
    sum_bias_ = product.sum_bias != nullptr ? product.sum_bias[index] : 0;
    scale_ = bits_of(product.scale, index);
    bias_ = bits_of(product.bias, index);
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int row = part.row + std::min(own + i * kGroupThreads, part.rows - 1);
      row_scales_[i] = product.row_scale != nullptr ? product.row_scale[row] : 1;
    }
  }

  __device__ __forceinline__ void publish(const GroupedMatmul& product,
                                          Factors<kRows>& factors) const {
    const int own = thread_in_group();
    factors.sum_bias[own] = sum_bias_;
    factors.scale[own] = product.scale ? value_of(scale_, product.scale.dtype) : 1;
    factors.bias[own] = value_of(bias_, product.bias.dtype);
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      if (own + i * kGroupThreads < kRows)
        factors.row_scale[own + i * kGroupThreads] = row_scales_[i];
    }
  }

 private:
  static constexpr int kRowsEach = tiles_for(kRows, kGroupThreads);

  static __device__ uint32_t bits_of(const FloatArray& values, int64_t i) {
    if (!values) return 0;
    return values.dtype == DType::kFloat32 ? static_cast<const uint32_t*>(values.data)[i]
                                           : static_cast<const uint16_t*>(values.data)[i];
  }
  static __device__ float value_of(uint32_t bits, DType dtype) {
    if (dtype == DType::kFloat16) return half_of<Float16>(bits, 0);
    return dtype == DType::kBFloat16 ? half_of<BFloat16>(bits, 0) : bit_cast<float>(bits);
  }

  int32_t sum_bias_;
  uint32_t scale_, bias_;
  float row_scales_[kRowsEach];
};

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
