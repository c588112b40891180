#include "torch/aten/host_kernels.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/histc.h>
#include <ATen/ops/ones_like.h>

namespace anynpu::backend {
namespace {

// The CPU's kernel takes no generator, and would draw from the CPU's.
std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double p,
                                                  std::optional<bool> train) {
  const at::TensorOptions mask_options = input.options().dtype(at::kBool);
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, mask_options)};
  at::Tensor mask = at::empty_like(input, mask_options).bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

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
  register_on_npu(aten, "native_dropout", &native_dropout);
  register_on_npu(aten, "histc", &histc);
  register_host_products(aten);
  register_host_rnn_cells(aten);
  register_host_batch_norm(aten);
  register_host_zeros(aten);
}

}  // namespace anynpu::backend
