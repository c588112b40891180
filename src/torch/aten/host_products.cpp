// Matrix products with an `out_dtype`: 16-bit factors, and the float32 sums without rounding.

#include "runtime/error.h"
#include "torch/aten/host_kernels.h"

namespace anynpu::backend {
namespace {

using at::Tensor;

std::pair<Tensor, Tensor> factors_as(c10::ScalarType dtype, std::string_view op, const Tensor& left,
                                     const Tensor& right) {
  const c10::ScalarType given = left.scalar_type();
  if (right.scalar_type() != given) {
    fail(ErrorCode::kType, op, ": input dtypes must be the same, got ", given, " and ",
         right.scalar_type());
  }
  if (dtype != given && (dtype != at::kFloat || (given != at::kHalf && given != at::kBFloat16))) {
    fail(ErrorCode::kType, op,
         ": out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs, got ", dtype,
         " for ", given);
  }
  return {left.to(dtype), right.to(dtype)};
}

Tensor addend_as(c10::ScalarType dtype, std::string_view op, const Tensor& self,
                 const Tensor& factor) {
  if (self.scalar_type() != dtype && self.dtype() != factor.dtype()) {
    fail(ErrorCode::kType, op, ": self dtype must match either out_dtype or the factors', got ",
         self.scalar_type());
  }
  return self.to(dtype);
}

Tensor mm_as(const Tensor& self, const Tensor& mat2, c10::ScalarType dtype) {
  const auto [left, right] = factors_as(dtype, "mm", self, mat2);
  return left.mm(right);
}

Tensor bmm_as(const Tensor& self, const Tensor& mat2, c10::ScalarType dtype) {
  const auto [left, right] = factors_as(dtype, "bmm", self, mat2);
  return left.bmm(right);
}

Tensor addmm_as(const Tensor& self, const Tensor& mat1, const Tensor& mat2, c10::ScalarType dtype,
                const at::Scalar& beta, const at::Scalar& alpha) {
  const auto [left, right] = factors_as(dtype, "addmm", mat1, mat2);
  return addend_as(dtype, "addmm", self, mat1).addmm(left, right, beta, alpha);
}

Tensor baddbmm_as(const Tensor& self, const Tensor& batch1, const Tensor& batch2,
                  c10::ScalarType dtype, const at::Scalar& beta, const at::Scalar& alpha) {
  const auto [left, right] = factors_as(dtype, "baddbmm", batch1, batch2);
  return addend_as(dtype, "baddbmm", self, batch1).baddbmm(left, right, beta, alpha);
}

template <class... Arguments>
void register_product(torch::Library& aten, const std::string& name,
                      Tensor (*product)(Arguments...)) {
  register_on_npu(aten, (name + ".dtype").c_str(), product);
  register_on_npu(aten, (name + ".dtype_out").c_str(),
                  [name, product](Arguments... arguments, Tensor& out) -> Tensor& {
                    return write_out(name, out, product(arguments...));
                  });
}

}  // namespace

void register_host_products(torch::Library& aten) {
  register_product(aten, "mm", &mm_as);
  register_product(aten, "bmm", &bmm_as);
  register_product(aten, "addmm", &addmm_as);
  register_product(aten, "baddbmm", &baddbmm_as);
}

}  // namespace anynpu::backend
