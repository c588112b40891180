// Loads of narrow integers, and moves between lanes.

using SignedWords = int32_t __attribute__((vector_size(4 * kLanes)));

inline SignedWords load_signed_bytes(const void* from) {
#if ANYNPU_SIMD_LANES == 16
  return SignedWords(
      _mm512_maskz_cvtepi8_epi32(0xFFFF, _mm_loadu_si128(static_cast<const __m128i*>(from))));
#elif ANYNPU_SIMD_LANES == 8
  return SignedWords(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
#else
  using Bytes = int8_t __attribute__((vector_size(16)));
  int32_t four = 0;
  std::memcpy(&four, from, sizeof(four));
  const auto bytes = Bytes(SignedWords{four});
  return SignedWords(__builtin_shufflevector(bytes, bytes, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3,
                                             3, 3)) >>
         24;
#endif
}

inline Floats to_floats(SignedWords words) { return __builtin_convertvector(words, Floats); }

inline Floats load_int8(const int8_t* from, int64_t count) {
  if (count >= kLanes) return to_floats(load_signed_bytes(from));
  int8_t padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return to_floats(load_signed_bytes(padded));
}

// Of 2 * kLanes int4: those in the bytes' low halves, and those in their high ones.
inline Pair load_int4(const int8_t* from) {
  const SignedWords bytes = load_signed_bytes(from);
#if ANYNPU_SIMD_LANES == 16
  constexpr Floats kValues{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
  return {_mm512_maskz_permutexvar_ps(0xFFFF, __m512i(bytes), kValues), to_floats(bytes >> 4)};
#else
  return {to_floats(SignedWords(Words(bytes) << 28) >> 28), to_floats(bytes >> 4)};
#endif
}

template <int... kLane>
inline Pair unzip(const Pair& pair, std::integer_sequence<int, kLane...> /*lanes*/) {
  return {__builtin_shufflevector(pair[0], pair[1], (2 * kLane)...),
          __builtin_shufflevector(pair[0], pair[1], (2 * kLane + 1)...)};
}
template <int... kLane>
inline Pair zip(const Pair& pair, std::integer_sequence<int, kLane...> /*lanes*/) {
  return {__builtin_shufflevector(pair[0], pair[1], (kLane / 2 + kLane % 2 * kLanes)...),
          __builtin_shufflevector(pair[0], pair[1], ((kLane + kLanes) / 2 + kLane % 2 * kLanes)...)};
}

// From consecutive values to the even ones and the odd ones, and back.
inline Pair unzip(const Pair& pair) { return unzip(pair, std::make_integer_sequence<int, kLanes>()); }
inline Pair zip(const Pair& pair) { return zip(pair, std::make_integer_sequence<int, kLanes>()); }

// With kLanes vectors, lane i is the sum of vector i.
template <int kCount = kLanes>
[[gnu::always_inline]] inline Floats sum_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Pair halves =
        unzip({sum_each<kCount / 2>(vectors), sum_each<kCount / 2>(vectors + kCount / 2)});
    return halves[0] + halves[1];
  }
}

// Every lane is all of them, combined.
template <class Combine>
[[gnu::always_inline]] inline Floats across_lanes(Floats values, const Combine& combine) {
#pragma GCC unroll 4
  for (int64_t left = kLanes; left > 1; left /= 2) {
    const Pair halves = unzip({values, values});
    values = combine(halves[0], halves[1]);
  }
  return values;
}
