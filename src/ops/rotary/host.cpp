#include <utility>
#include <vector>

#include "ops/core/grain.h"
#include "ops/rotary/kernels.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/rotary/host.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops {

void run_on_host(const Rotate& rotate) {
  const int64_t rows = rotate.sizes[0] * rotate.sizes[1] * rotate.sizes[2];
  dispatch_float(rotate.dtype, [&]<class T> {
    parallel_for(rows, grain(rotate.width * 4), [&](int64_t begin, int64_t end) {
      ANYNPU_SIMD_SELECT(rotate_rows<T>)(rotate, begin, end);
    });
  });
}

void run_on_host(const RotateByPosition& rotate) {
  const int64_t width = (rotate.parts[0].count + rotate.parts[1].count) * rotate.head_size;
  dispatch_float(rotate.dtype, [&]<class T> {
    parallel_for(rotate.tokens, grain(width * 4), [&](int64_t begin, int64_t end) {
      std::vector<T> angles(4 * rotate.frequencies);
      ANYNPU_SIMD_SELECT(rotate_tokens<T>)(rotate, begin, end, angles.data());
    });
  });
}

}  // namespace anynpu::ops
