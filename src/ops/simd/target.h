#pragma once

#include <cstdint>

#include "runtime/export.h"

namespace anynpu::ops::simd {

// kBaseline is whatever the build may assume: SSE2 on x86-64, NEON on AArch64.
enum class Target : uint8_t { kBaseline, kAvx2, kAvx512 };

// The widest that this CPU runs. PyTorch's ATEN_CPU_CAPABILITY (default, avx2) lowers it.
ANYNPU_API Target target();

}  // namespace anynpu::ops::simd
