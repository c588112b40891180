#include "torch/aten/host_kernels.h"

#include <ATen/native/Resize.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/histc.h>

#include "runtime/error.h"
#include "torch/maybe_tensor.h"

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

at::Tensor depthwise(const at::Tensor& self, const at::Tensor& weight,
                     c10::IntArrayRef /*kernel_size*/, const MaybeTensor& bias,
                     c10::IntArrayRef stride, c10::IntArrayRef padding, c10::IntArrayRef dilation) {
  return at::convolution(self, weight, bias, stride, padding, dilation, /*transposed=*/false,
                         /*output_padding=*/{0, 0}, /*groups=*/self.size(1));
}

at::Tensor& depthwise_out(const at::Tensor& self, const at::Tensor& weight,
                          c10::IntArrayRef kernel_size, const MaybeTensor& bias,
                          c10::IntArrayRef stride, c10::IntArrayRef padding,
                          c10::IntArrayRef dilation, at::Tensor& out) {
  return write_out("_conv_depthwise2d", out,
                   depthwise(self, weight, kernel_size, bias, stride, padding, dilation));
}

at::Tensor masked_scale(const at::Tensor& self, const at::Tensor& mask, double scale) {
  if (mask.scalar_type() != at::kByte) {
    fail(ErrorCode::kType, "_masked_scale: mask should be torch.uint8 dtype, got ",
         mask.scalar_type());
  }
  return self.mul(mask).mul_(scale);
}

}  // namespace

at::Tensor& write_out(std::string_view op, at::Tensor& out, const at::Tensor& result) {
  if (out.dtype() != result.dtype() || out.device() != result.device()) {
    fail(ErrorCode::kType, op, ": out must be a ", result.dtype(), " tensor on ", result.device(),
         ", got ", out.dtype(), " on ", out.device());
  }
  at::native::resize_output(out, result.sizes());
  return out.copy_(result);
}

void register_host_kernels(torch::Library& aten) {
  register_on_npu(aten, "histc", &histc);
  register_on_npu(aten, "_conv_depthwise2d", &depthwise);
  register_on_npu(aten, "_conv_depthwise2d.out", &depthwise_out);
  register_on_npu(aten, "_masked_scale", &masked_scale);
  register_host_products(aten);
  register_host_rnn_cells(aten);
  register_host_zeros(aten);
}

}  // namespace anynpu::backend
