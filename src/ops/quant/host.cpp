#include "ops/core/grain.h"
#include "ops/quant/kernels.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/quant/host.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops {

void run_on_host(const DynamicQuant& quant) {
  dispatch_weighted(quant.dtype, quant.smooth.dtype, [&]<class T, class W> {
    parallel_for(quant.rows, grain(quant.width * 4), [&](int64_t begin, int64_t end) {
      ANYNPU_SIMD_SELECT(quantize_rows<T, W>)(quant, begin, end);
    });
  });
}

}  // namespace anynpu::ops
