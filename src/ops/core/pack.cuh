#pragma once

#include <cstdint>
#include <type_traits>

#include "ops/core/half.h"

// Floats of any type in 32-bit registers.
namespace anynpu::ops {

// The word's low or high half, or all of it for float.
template <class T>
__device__ float widen(uint32_t word, int half) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(half == 0 ? word << 16 : word & 0xFFFF0000);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(word >> (16 * half))));
  } else {
    return __uint_as_float(word);
  }
}

// Rounds two values into a word, or only `low` for float.
template <class T>
__device__ uint32_t narrow(float low, float high) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return __float_as_uint(low);
  }
}

// To global memory. The compiler would split some plain assignments into four narrow stores.
__device__ inline void store_vector(void* aligned, uint4 vector) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(aligned)),
               "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w)
               : "memory");
}

// kSize consecutive values that one thread moves: a single one, or whole aligned 16-byte vectors.
template <class T, int kSize>
class Pack {
 public:
  // Keeps the bits as they are, so that nothing waits for the load yet.
  __device__ void load(const T* from) {
    if constexpr (kSize == 1) {
      words_[0] = *reinterpret_cast<const Unit*>(from);
    } else {
#pragma unroll
      for (int w = 0; w < kWords; w += 4) {
        const uint4 vector = reinterpret_cast<const uint4*>(from)[w / 4];
        words_[w] = vector.x, words_[w + 1] = vector.y;
        words_[w + 2] = vector.z, words_[w + 3] = vector.w;
      }
    }
  }

  __device__ float operator[](int i) const { return widen<T>(words_[i / kPerWord], i % kPerWord); }

  // Rounds `value(i)` for each i below kSize.
  template <class Values>
  __device__ static Pack of(const Values& value) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kSize; i += kPerWord) {
      const float low = value(i);
      pack.words_[i / kPerWord] = narrow<T>(low, kPerWord == 2 && kSize > 1 ? value(i + 1) : 0.F);
    }
    return pack;
  }

  __device__ void store(T* to) const {
    if constexpr (kSize == 1) {
      *reinterpret_cast<Unit*>(to) = static_cast<Unit>(words_[0]);
    } else {
      static_assert(kWords == 4);
      store_vector(to, {words_[0], words_[1], words_[2], words_[3]});
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kWords = (kSize + kPerWord - 1) / kPerWord;
  using Unit = std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;

  uint32_t words_[kWords];
};

// The size of a pack of one vector.
template <class T>
inline constexpr int kVectorSize = 16 / sizeof(T);

}  // namespace anynpu::ops
