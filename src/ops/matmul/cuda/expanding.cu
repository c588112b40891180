#if ANYNPU_HAS_CUTLASS

#include "ops/matmul/cuda/launch.cuh"

namespace anynpu::ops::product {

void launch_expanding(const GroupedMatmul& product, cudaStream_t stream) {
  dispatch_half(product.dtype, [&]<class T> {
    const auto launch = [&]<int kBits> {
      if (product.integers.offset != nullptr)
        return launch_as<Expanding<T, kBits, true>, true>(product, stream);
      launch_as<Expanding<T, kBits, false>, true>(product, stream);
    };
    if (product.integers.bits == 4) return launch.template operator()<4>();
    launch.template operator()<8>();
  });
}

}  // namespace anynpu::ops::product

#endif
