#include "ops/cast/hifloat8.h"
#include "ops/cast/hifloat8_tables.h"
#include "ops/core/dispatch.h"
#include "runtime/host/parallel.h"

#define ANYNPU_SIMD_SOURCE "ops/cast/hifloat8_host.inc"
#include "ops/simd/each_target.h"

namespace anynpu::ops {

constexpr hifloat8::Tables hifloat8::kOnHost = hifloat8::make_tables();

constexpr int64_t kGrain = 1 << 15;

void run_on_host(const EncodeHiFloat8& kernel) {
  dispatch_float(kernel.dtype, [&]<class T> {
    const auto* values = static_cast<const T*>(kernel.values);
    parallel_for(kernel.count, kGrain, [&](int64_t begin, int64_t end) {
      ANYNPU_SIMD_SELECT(encode<T>)(values + begin, kernel.codes + begin, end - begin);
    });
  });
}

void run_on_host(const DecodeHiFloat8& kernel) {
  dispatch_float(kernel.dtype, [&]<class T> {
    auto* values = static_cast<T*>(kernel.values);
    parallel_for(kernel.count, kGrain, [&](int64_t begin, int64_t end) {
      ANYNPU_SIMD_SELECT(decode<T>)(kernel.codes + begin, values + begin, end - begin);
    });
  });
}

}  // namespace anynpu::ops
