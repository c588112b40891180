// Vectors of kLanes floats, for the target that each_target.h is compiling. They take the ordinary
// operators. Loads and stores convert as half.h does, and need no alignment.

inline constexpr int64_t kLanes = ANYNPU_SIMD_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// What each target does in its own way. The masked forms keep GCC 12 from a false warning.
#if ANYNPU_SIMD_LANES == 16

inline Words load_widened(const void* from) {
  return Words(
      _mm512_maskz_cvtepu16_epi32(0xFFFF, _mm256_loadu_si256(static_cast<const __m256i*>(from))));
}
inline void store_narrowed(void* to, Words words) {
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(words)));
}
inline Floats load(const Float16* from) {
  return _mm512_maskz_cvtph_ps(0xFFFF, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}
inline void store(Float16* to, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}
inline void store_uncached(void* aligned, Words words) {
  _mm512_stream_si512(static_cast<__m512i*>(aligned), __m512i(words));
}
inline void store_halves_uncached(Float16* aligned, Floats values) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(aligned),
                      _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

#elif ANYNPU_SIMD_LANES == 8

inline Words load_widened(const void* from) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}
inline void store_narrowed(void* to, Words words) {
  const auto both = __m256i(words);
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm_packus_epi32(_mm256_castsi256_si128(both),
                                                               _mm256_extracti128_si256(both, 1)));
}
inline Floats load(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
inline void store(Float16* to, Floats values) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
inline void store_uncached(void* aligned, Words words) {
  _mm256_stream_si256(static_cast<__m256i*>(aligned), __m256i(words));
}
inline void store_halves_uncached(Float16* aligned, Floats values) {
  _mm_stream_si128(reinterpret_cast<__m128i*>(aligned),
                   _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

#else

using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

inline Words load_widened(const void* from) {
  HalfWords halves;
  std::memcpy(&halves, from, sizeof(halves));
  return __builtin_convertvector(halves, Words);
}
inline void store_narrowed(void* to, Words words) {
  const auto halves = __builtin_convertvector(words, HalfWords);
  std::memcpy(to, &halves, sizeof(halves));
}
#ifdef __aarch64__
inline Floats load(const Float16* from) {
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))));
}
inline void store(Float16* to, Floats values) {
  vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(values))));
}
#else
inline Floats load(const Float16* from) {
  return Floats{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
}
inline void store(Float16* to, Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = Float16(values[lane]);
}
#endif
inline void store_uncached(void* aligned, Words words) {
#ifdef __x86_64__
  _mm_stream_si128(static_cast<__m128i*>(aligned), __m128i(words));
#else
  std::memcpy(aligned, &words, sizeof(words));  // Arm cores detect streams by themselves.
#endif
}
inline void store_halves_uncached(Float16* aligned, Floats values) { store(aligned, values); }
// Rounded once where the target can, so not for results that must agree to the bit.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

#endif

inline Words load_words(const void* from) {
  Words words;
  std::memcpy(&words, from, sizeof(words));
  return words;
}

inline Floats load(const float* from) { return Floats(load_words(from)); }
inline void store(float* to, Floats values) { std::memcpy(to, &values, sizeof(values)); }

// The high half of each word is the nearest bfloat16.
inline Words round_high_halves(Floats values) {
  const auto words = Words(values);
  // NOLINTNEXTLINE(misc-redundant-expression): true for NaN, which so becomes all ones.
  return (words + 0x7FFF + ((words >> 16) & 1)) | Words(values != values);
}

inline Floats load(const BFloat16* from) { return Floats(load_widened(from) << 16); }
inline void store(BFloat16* to, Floats values) {
  store_narrowed(to, round_high_halves(values) >> 16);
}

// 2 * kLanes consecutive values, in the lanes that suit their type: bfloat16 then needs no
// shuffles. That is right for sums and element-wise work, as long as all operands have one type.
using Pair = std::array<Floats, 2>;

template <class T>
inline Pair load_pair(const T* from) {
  return {load(from), load(from + kLanes)};
}
template <class T>
inline void store_pair(T* to, const Pair& pair) {
  store(to, pair[0]);
  store(to + kLanes, pair[1]);
}

inline Pair load_pair(const BFloat16* from) {
  const Words words = load_words(from);
  return {Floats(words << 16), Floats(words & 0xFFFF0000)};
}
inline void store_pair(BFloat16* to, const Pair& pair) {
  const Words words = round_high_halves(pair[0]) >> 16 | (round_high_halves(pair[1]) & 0xFFFF0000);
  std::memcpy(static_cast<void*>(to), &words, sizeof(words));
}

// For the end of a row: only the first `count` values, which may be all. The rest load as 0.
template <class T>
inline Pair load_pair(const T* from, int64_t count) {
  if (count >= 2 * kLanes) return load_pair(from);
  T padded[2 * kLanes] = {};
  std::copy_n(from, count, padded);
  return load_pair(padded);
}
template <class T>
inline void store_pair(T* to, const Pair& pair, int64_t count) {
  if (count >= 2 * kLanes) return store_pair(to, pair);
  T padded[2 * kLanes];
  store_pair(padded, pair);
  std::copy_n(padded, count, to);
}

// Likewise for a single vector, whose lanes are in the same order for every type.
template <class T>
inline Floats load(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return load(padded);
}
template <class T>
inline void store(T* to, Floats values, int64_t count) {
  if (count >= kLanes) return store(to, values);
  T padded[kLanes];
  store(padded, values);
  std::copy_n(padded, count, to);
}

inline float sum_lanes(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// Calls `step(column, count)` for each vector of a row. Only the last has fewer than kLanes
// columns.
template <class Step>
[[gnu::flatten]] inline void for_each_vector(int64_t width, const Step& step) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) step(column, kLanes);
  if (column < width) step(column, width - column);
}

// Adds up what `term(column, count)` gives for each vector of a row, in four independent chains.
template <class Term>
[[gnu::flatten]] inline float sum_vectors(int64_t width, const Term& term) {
  Floats sums[4] = {};
  int64_t done = 0;
  for (; done + 4 * kLanes <= width; done += 4 * kLanes) {
    for (int i = 0; i < 4; ++i) sums[i] += term(done + i * kLanes, kLanes);
  }
  for_each_vector(width - done,
                  [&](int64_t column, int64_t count) { sums[0] += term(done + column, count); });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Stores that spare the cache, and the read that an ordinary one would cause. Before another thread
// may read what they wrote, call finish_uncached().

inline constexpr int64_t kCacheLine = 64;

template <class T>
inline void store_pair_uncached(T* aligned, const Pair& pair) {
  T values[2 * kLanes];
  store_pair(values, pair);
  for (size_t i = 0; i < 2 * kLanes; i += sizeof(Words) / sizeof(T))
    store_uncached(aligned + i, load_words(values + i));
}

inline void store_pair_uncached(Float16* aligned, const Pair& pair) {
  store_halves_uncached(aligned, pair[0]);
  store_halves_uncached(aligned + kLanes, pair[1]);
}

// Meanwhile it prefetches as many bytes of `next`.
inline void copy_uncached(void* to, const void* from, int64_t bytes, const void* next) {
  auto* out = static_cast<char*>(to);
  const auto* in = static_cast<const char*>(from);
  int64_t done =
      std::min(bytes, static_cast<int64_t>(-reinterpret_cast<uintptr_t>(out) % kCacheLine));
  if (done > 0) std::memcpy(out, in, done);
  for (const int64_t end = bytes - (bytes - done) % kCacheLine; done < end; done += sizeof(Words)) {
    __builtin_prefetch(static_cast<const char*>(next) + done);
    store_uncached(out + done, load_words(in + done));
  }
  if (done < bytes) std::memcpy(out + done, in + done, bytes - done);
}

inline void finish_uncached() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}
