#if ANYNPU_HAS_CUTLASS

#include "ops/matmul/cuda/launch.cuh"

namespace anynpu::ops::product {

void launch_expanding(const GroupedMatmul& product, cudaStream_t stream) {
  dispatch_half(product.dtype, [&]<class T> {
    if (product.integers.bits == 4) return launch_as<Expanding<T, 4>, true>(product, 1, stream);
    launch_as<Expanding<T, 8>, true>(product, 1, stream);
  });
}

}  // namespace anynpu::ops::product

#endif
