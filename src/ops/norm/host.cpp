#include <algorithm>
#include <cmath>

#include "ops/core/grain.h"
#include "ops/norm/kernels.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/norm/host.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops {

void run_on_host(const RmsNorm& norm) {
  dispatch_weighted(norm.dtype, norm.gamma.dtype, [&]<class T, class W> {
    parallel_for(norm.rows, grain(norm.width * 4), [&](int64_t begin, int64_t end) {
      ANYNPU_SIMD_SELECT(normalize_rows<T, W>)(norm, begin, end);
    });
  });
}

void run_on_host(const RmsNormGrad& grad) {
  // The parts do not depend on the number of threads, and so neither does the result.
  constexpr int64_t kMaxParts = 64;
  const int64_t parts = std::clamp<int64_t>(grad.rows / grain(grad.width * 2), 1,
                                            std::min(grad.max_parts, kMaxParts));
  dispatch_weighted(grad.dtype, grad.gamma.dtype, [&]<class T, class W> {
    const auto run_rows = ANYNPU_SIMD_SELECT(normalize_rows_grad<T, W>);
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        run_rows(grad, grad.rows * part / parts, grad.rows * (part + 1) / parts,
                 grad.part_sums + part * grad.width);
      }
    });
  });

  std::copy_n(grad.part_sums, grad.width, grad.dgamma);
  for (int64_t part = 1; part < parts; ++part) {
    const float* sums = grad.part_sums + part * grad.width;
    for (int64_t i = 0; i < grad.width; ++i) grad.dgamma[i] += sums[i];
  }
}

}  // namespace anynpu::ops
