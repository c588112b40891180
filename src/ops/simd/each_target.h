#pragma once

// Compiles one source for each SIMD target, in a namespace of its own:
//
//   #define ANYNPU_SIMD_SOURCE "ops/family/host/kernel.inc"
//   #include "ops/simd/each_target.h"
//   ...
//   ANYNPU_SIMD_SELECT(function)(arguments);
//
// The source is written with vector.inc and includes nothing. Its headers go before this one, or
// their inline functions could reach the rest of the program with instructions that the CPU lacks.
// A lambda that takes vectors needs a capture default, or GCC 12 builds part of it for the
// baseline.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "ops/core/half.h"
#include "ops/simd/target.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// NOLINTBEGIN(bugprone-suspicious-include, readability-duplicate-include)

namespace anynpu::ops::simd::baseline {
#define ANYNPU_SIMD_LANES 4
#include "ops/simd/vector.inc"
#include ANYNPU_SIMD_SOURCE
#undef ANYNPU_SIMD_LANES
}  // namespace anynpu::ops::simd::baseline

#ifdef __x86_64__

#define ANYNPU_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define ANYNPU_SIMD_BEGIN(features) \
  ANYNPU_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ANYNPU_SIMD_END ANYNPU_PRAGMA(clang attribute pop)
#else
#define ANYNPU_SIMD_BEGIN(features) \
  ANYNPU_PRAGMA(GCC push_options) ANYNPU_PRAGMA(GCC target(features))
#define ANYNPU_SIMD_END ANYNPU_PRAGMA(GCC pop_options)
#endif

ANYNPU_SIMD_BEGIN("avx2,f16c,fma")
namespace anynpu::ops::simd::avx2 {
#define ANYNPU_SIMD_LANES 8
#include "ops/simd/vector.inc"
#include ANYNPU_SIMD_SOURCE
#undef ANYNPU_SIMD_LANES
}  // namespace anynpu::ops::simd::avx2
ANYNPU_SIMD_END

ANYNPU_SIMD_BEGIN("avx512f")
namespace anynpu::ops::simd::avx512 {
#define ANYNPU_SIMD_LANES 16
#include "ops/simd/vector.inc"
#include ANYNPU_SIMD_SOURCE
#undef ANYNPU_SIMD_LANES
}  // namespace anynpu::ops::simd::avx512
ANYNPU_SIMD_END

#define ANYNPU_SIMD_TARGETS(...)                                                          \
  std::array {                                                                            \
    &::anynpu::ops::simd::baseline::__VA_ARGS__, &::anynpu::ops::simd::avx2::__VA_ARGS__, \
        &::anynpu::ops::simd::avx512::__VA_ARGS__                                         \
  }

#else

#define ANYNPU_SIMD_TARGETS(...) \
  std::array { &::anynpu::ops::simd::baseline::__VA_ARGS__ }

#endif

// NOLINTEND(bugprone-suspicious-include, readability-duplicate-include)

// A function of the source, as compiled for simd::target().
#define ANYNPU_SIMD_SELECT(...) \
  ANYNPU_SIMD_TARGETS(__VA_ARGS__)[static_cast<size_t>(::anynpu::ops::simd::target())]
