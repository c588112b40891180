#include "ops/cast/cast.h"

#include "ops/cast/strided_copy.h"

namespace anynpu::ops {

void cast(Call& call, const Tensor& self, DType dtype, Tensor& out) {
  using enum DType;
  const auto types = {kBool,    kInt8,      kUInt8,     kInt16,     kUInt16,   kInt32,
                      kUInt32,  kInt64,     kUInt64,    kFloat16,   kBFloat16, kFloat32,
                      kFloat64, kComplex32, kComplex64, kComplex128};
  call.check_dtype("self", self, types);
  call.output("out", out, dtype, self.shape);
  call.check_dtype("out", out, types);

  const int64_t count = self.shape.numel();
  if (count == 0) return;
  if (dtype == self.dtype) {
    pack(call, self.data, {1}, {out.data, dtype, {count}});
  } else {
    call.launch(Convert{self.data, self.dtype, out.data, dtype, count});
  }
}

}  // namespace anynpu::ops
