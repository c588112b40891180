#pragma once

#include "ops/core/mma.cuh"

// Tiles of an integer weight in shared memory, as they lie in the tensor, and how a warp makes the
// left operands of its products from them. A tile has 64 inputs and 256 columns, of which each of
// eight warps takes 32: two operands, in each of which a thread has two neighbouring columns.
namespace anynpu::ops::integers {

inline constexpr int kDepth = 64;
inline constexpr int kColumns = 256;
inline constexpr int kWarpColumns = 32;
inline constexpr int kChunkDepth = 32;  // The inputs that are turned at once. They share a scale.
inline constexpr int kChunks = kDepth / kChunkDepth;

// After the weights come [scale, offset][chunk][column].
inline constexpr int kParameterRowBytes = kColumns * 2;
inline constexpr int kParameterBytes = 2 * kChunks * kParameterRowBytes;

// A plain tile is panels of [input][128 bytes], and a transposed one [column][its inputs].
template <int kBits>
struct Tile {
  static constexpr int kBytes = kDepth * kColumns * kBits / 8;
  static constexpr int kPanelBytes = kDepth * 128;
  static constexpr int kColumnBytes = kDepth * kBits / 8;

  static __device__ uint32_t plain(int input, int piece) {
    return piece / 8 * kPanelBytes + swizzled<128>(input, piece % 8);
  }
  static __device__ uint32_t transposed(int column, int piece) {
    return swizzled<kColumnBytes>(column, piece);
  }

  // The first of this thread's two columns in an operand, among its warp's.
  static __device__ int column_of(int operand, bool is_transposed) {
    return kBits == 4 && !is_transposed ? 4 * lane_row() + 2 * operand
                                        : 16 * operand + 2 * lane_row();
  }
};

// An operand of bytes from 32 rows of a panel. The tensor cores read bytes only along the inner
// dimension, so they are turned in registers.
__device__ inline void load_turned(uint32_t (&to)[4], uint32_t rows, int piece) {
  // Matrices 0 and 1 give a lane the inputs 4c to 4c + 3 of two columns, and 2 and 3 those 16
  // later. Lanes with c above 1 get the later pair first, so that eight rows fill all banks.
  const int matrix = lane_id() / 8, place = lane_id() % 8;
  const int row = matrix / 2 * 16 + place / 2 * 4 + (matrix % 2 ^ place / 4) * 2 + place % 2;
  const uint32_t even = lane_id() % 4 < 2 ? 0x6420 : 0x2064, odd = even + 0x1111;
  uint32_t read[4];
  load_transposed(read, rows + swizzled<128>(row, piece));
#pragma unroll
  for (int i = 0; i < 4; ++i)
    to[i] = __byte_perm(read[i & 2], read[i | 1], i % 2 == 0 ? even : odd);
}

template <class Value>
__device__ Value load_shared(uint32_t address) {
  return *static_cast<const Value*>(__cvta_shared_to_generic(address));
}

// Gives (value + offset) * scale for two columns. The offset's whole part is added exactly, so the
// weight is rounded once, and the rest of the offset once.
template <class T, int kBits, bool kHasOffset>
class Expander {
 public:
  Expander() = default;
  __device__ explicit Expander(uint32_t scale_address)
      : scale_(load_shared<Pair>(scale_address)), base_(both(kBase)), rest_(both(0)) {
    if (!kHasOffset) return;
    constexpr float kExact = 120;
    const Pair offset = load_shared<Pair>(scale_address + kChunks * kParameterRowBytes);
    const Pair whole = h2rint(__hmin2(__hmax2(offset, both(-kExact)), both(kExact)));
    base_ = __hsub2(base_, whole);
    rest_ = __hmul2(__hsub2(offset, whole), scale_);
  }

  // Of one column's two values, which are the low bits of the word's halves.
  __device__ uint32_t operator()(uint32_t values, int column) const {
    const auto own = [&](Pair pair) {
      return column == 0 ? Pair(pair.x, pair.x) : Pair(pair.y, pair.y);
    };
    Pair shifted;
    if constexpr (kIsSplit) {
      shifted = __hsub2(with_exponent<0x7F, 0>(values), with_exponent<0x80, 0>(values));
    } else {
      shifted = with_exponent<(1 << kBits) - 1, kSign>(values);
    }
    if (kHasOffset || !kIsSplit) shifted = __hsub2(shifted, own(base_));
    return bit_cast<uint32_t>(kHasOffset ? __hfma2(shifted, own(scale_), own(rest_))
                                         : __hmul2(shifted, own(scale_)));
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, Float16>;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  // From 1,024 in float16, and from 128 in bfloat16, the low bits count whole numbers. The latter
  // has seven, so there the sign bit of a byte goes into a number of its own.
  static constexpr uint32_t kExponent = kIsHalf ? 0x6400 : 0x4300;
  static constexpr bool kIsSplit = !kIsHalf && kBits == 8;
  static constexpr uint32_t kSign = 1 << (kBits - 1);
  static constexpr float kBase = kIsSplit ? 0 : (kIsHalf ? 1024 : 128) + kSign;

  static __device__ Pair both(float value) { return bit_cast<Pair>(rounded_pair<T>(value, value)); }

  template <uint32_t kMask, uint32_t kFlip>
  static __device__ Pair with_exponent(uint32_t values) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;"  // (a & b) ^ c
        : "+r"(values)
        : "n"(kMask * 0x10001), "n"((kExponent | kFlip) * 0x10001));
    return bit_cast<Pair>(values);
  }

  Pair scale_, base_, rest_;
};

// A warp's share of one chunk. `warp` is among the tile's eight.
template <class T, int kBits, bool kTransposed, bool kHasOffset>
class Chunk {
 public:
  __device__ __forceinline__ Chunk(uint32_t tile, int warp, int chunk) {
    using Places = Tile<kBits>;
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const int column = warp * kWarpColumns + Places::column_of(operand, kTransposed);
      expanders_[operand] = Expander<T, kBits, kHasOffset>(tile + Places::kBytes +
                                                           chunk * kParameterRowBytes + 2 * column);
      if constexpr (kTransposed) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          read_column(words_[2 * operand + half], tile, column + half, chunk);
        }
      } else if (kBits == 8 || operand == 0) {
        load_transposed(words_[operand], tile + Places::plain(chunk * kChunkDepth + lane_id(),
                                                              warp * kBits / 4 + operand));
      }
    }
  }

  // The two operands for the chunk's first 16 inputs, or for its second.
  __device__ __forceinline__ void expand(int step, uint32_t (&operands)[2][4]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int operand = i / 4, half = i % 2, word = 2 * step + i / 2 % 2;
      const uint32_t values = kTransposed  ? words_[2 * operand + half][word]
                              : kBits == 8 ? words_[operand][word] >> 8 * half
                                           : words_[0][word] >> (8 * operand + 4 * half);
      operands[operand][i % 4] = expanders_[operand](values, half);
    }
  }

 private:
  static __device__ __forceinline__ void read_column(uint32_t (&to)[4], uint32_t tile, int column,
                                                     int chunk) {
    const int own = lane_id() % 4;
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i) {
      const auto piece =
          load_shared<uint4>(tile + Tile<kBits>::transposed(column, chunk * kBits / 4 + i));
      const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int j = 0; j < 16 / kBits; ++j) {
        to[2 * i + j] =
            kBits == 4 ? __byte_perm(words[j], words[j] >> 4, 0x400 + own * 0x101)
                       : __byte_perm(words[2 * j % 4], words[2 * j % 4 + 1], 0x100 + own * 0x202);
      }
    }
  }

  // Each word has this thread's two of eight inputs, for one column or several.
  uint32_t words_[kTransposed ? 4 : 2][4];
  Expander<T, kBits, kHasOffset> expanders_[2];
};

}  // namespace anynpu::ops::integers
