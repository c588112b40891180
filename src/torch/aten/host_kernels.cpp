#include "torch/aten/host_kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/histc.h>

namespace anynpu::backend {
namespace {

// The CPU counts floating-point values only.
at::Tensor histc(const at::Tensor& self, int64_t bins, const at::Scalar& min,
                 const at::Scalar& max) {
  const at::Tensor values =
      self.is_floating_point() ? self : self.to(self.options().dtype(at::kDouble));
  at::Tensor counts = at::empty({0}, values.options());
  return at::histc_out(counts, values, bins, min, max).to(self.options());
}

}  // namespace

void register_host_kernels(torch::Library& aten) {
  register_on_npu(aten, "histc", &histc);
  register_host_products(aten);
  register_host_rnn_cells(aten);
  register_host_batch_norm(aten);
  register_host_zeros(aten);
}

}  // namespace anynpu::backend
