#if ANYNPU_HAS_CUTLASS

#include "ops/matmul/cuda/launch.cuh"

namespace anynpu::ops::product {
namespace {

// From so many rows in the mean group on, blocks work in pairs.
constexpr int kPairedRows = 256;

template <class Product>
void launch_halves(const Product& product, bool together, int blocks, cudaStream_t stream) {
  dispatch_half(product.dtype, [&]<class T> {
    if (together) return launch_as<Halves<T>, true>(product, blocks, stream);
    launch_as<Halves<T>, false>(product, blocks, stream);
  });
}

void launch_matmul(const GroupedMatmul& product, cudaStream_t stream) {
  if (product.integers.bits != 0) return launch_expanding(product, stream);
  const int blocks = product.groups.rows / product.groups.count >= kPairedRows ? 2 : 1;
  if (product.dtype == DType::kInt8) return launch_as<Int8s, true>(product, blocks, stream);
  if (product.dtype == DType::kFloat8E4M3) return launch_as<Float8s, true>(product, blocks, stream);
  // Taking turns hides the epilogue. Working together spares the producer, and the L2 cache.
  const bool together = product.epilogue != GroupedMatmul::Epilogue::kSwiGluGrad &&
                        (product.x.picked != nullptr || product.inputs > 2048);
  launch_halves(product, together, blocks, stream);
}

void launch_outer(const GroupedOuterProduct& product, cudaStream_t stream) {
  launch_halves(product, product.left.picked != nullptr || product.right.picked != nullptr,
                product.right.picked == nullptr && product.left_width >= kPairedRows ? 2 : 1,
                stream);
}

ANYNPU_CUDA_KERNEL(GroupedMatmul, launch_matmul);
ANYNPU_CUDA_KERNEL(GroupedOuterProduct, launch_outer);

}  // namespace
}  // namespace anynpu::ops::product

#endif
