#if ANYNPU_HAS_CUTLASS

#include "ops/matmul/cuda/launch.cuh"

namespace anynpu::ops::product {
namespace {

void launch_matmul(const GroupedMatmul& product, cudaStream_t stream) {
  if (product.integers.bits != 0) return launch_expanding(product, stream);
  if (product.dtype == DType::kInt8) return launch_as<Int8s, true>(product, stream);
  if (product.dtype == DType::kFloat8E4M3) return launch_as<Float8s, true>(product, stream);
  // Taking turns hides a long epilogue. Working together spares the producer, and the L2 cache.
  const bool in_turns = product.epilogue == GroupedMatmul::Epilogue::kSwiGluGrad
                            ? product.inputs <= 2048
                            : product.inputs <= 1024 && product.x.picked == nullptr;
  dispatch_half(product.dtype, [&]<class T> {
    if (in_turns) return launch_as<Halves<T>, false>(product, stream);
    launch_as<Halves<T>, true>(product, stream);
  });
}

void launch_outer(const GroupedOuterProduct& product, cudaStream_t stream) {
  dispatch_half(product.dtype, [&]<class T> { launch_as<Halves<T>, true>(product, stream); });
}

ANYNPU_CUDA_KERNEL(GroupedMatmul, launch_matmul);
ANYNPU_CUDA_KERNEL(GroupedOuterProduct, launch_outer);

}  // namespace
}  // namespace anynpu::ops::product

#endif
