#include "ops/matmul/product.h"

namespace anynpu::ops {
namespace {

template <class K>
void run_on_gpu(const K& kernel, std::string_view op, Stream& stream) {
  static const CudaLauncher launcher = find_cuda_kernel(K::kName);
  launcher(&kernel, op, stream);
}

template <class K>
void launch_with_counter(Call& call, Stream& stream, K product) {
  product.counter = call.scratch<int32_t>(1);
  run_on_gpu(product, call.name(), stream);
  finish_cuda_launch(stream);
}

}  // namespace

bool has_grouped_kernels(Stream& stream) {
  bool answer = false;
  if (stream.as_host() == nullptr) {
    run_on_gpu(GroupedKernelsProbe{&answer}, GroupedKernelsProbe::kName, stream);
  }
  return answer;
}

void launch_product(Call& call, Stream& stream, GroupedMatmul product) {
  launch_with_counter(call, stream, product);
}

void launch_product(Call& call, Stream& stream, GroupedOuterProduct product) {
  launch_with_counter(call, stream, product);
}

}  // namespace anynpu::ops
