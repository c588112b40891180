#include "ops/simd/target.h"

#include <algorithm>

#include "runtime/text.h"

namespace anynpu::ops::simd {
namespace {

Target supported() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return Target::kAvx512;
  if (__builtin_cpu_supports("avx2")) return Target::kAvx2;  // Each such CPU has F16C and FMA.
#endif
  return Target::kBaseline;
}

Target allowed() {
  const auto capability = environment("ATEN_CPU_CAPABILITY");
  if (capability == "default") return Target::kBaseline;
  return capability == "avx2" ? Target::kAvx2 : Target::kAvx512;
}

}  // namespace

Target target() {
  static const Target chosen = std::min(supported(), allowed());
  return chosen;
}

}  // namespace anynpu::ops::simd
