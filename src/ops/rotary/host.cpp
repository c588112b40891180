#include <utility>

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

}  // namespace anynpu::ops
