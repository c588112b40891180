#include <algorithm>
#include <numbers>

#include "ops/activation/kernels.h"
#include "ops/core/grain.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/activation/host.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops {

// Threads split the elements, as there may be only one row.
void run_on_host(const SwiGlu& glu) {
  const auto run_columns =
      dispatch_float(glu.dtype, []<class T> { return ANYNPU_SIMD_SELECT(swiglu_columns<T>); });
  parallel_for(glu.rows * glu.width, grain(0), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin / glu.width; begin < end; ++row) {
      const int64_t stop = std::min(end, (row + 1) * glu.width);
      run_columns(glu, row, begin - row * glu.width, stop - begin);
      begin = stop;
    }
  });
}

}  // namespace anynpu::ops
