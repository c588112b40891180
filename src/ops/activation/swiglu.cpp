#include "ops/activation/swiglu.h"

#include "ops/activation/kernels.h"

namespace anynpu::ops {
namespace {

void launch(Call& call, const Shape& half, int64_t dim, const Tensor& x, const void* dy,
            const Tensor& out) {
  if (call.traces() || half.empty()) return;
  const int64_t width = half.from(dim).numel();
  call.launch(SwiGlu{.rows = half.numel() / width,
                     .width = width,
                     .dtype = x.dtype,
                     .x = x.data,
                     .dy = dy,
                     .out = out.data});
}

}  // namespace

Shape check_halves(const Call& call, const Tensor& x, int64_t dim) {
  call.check_tensor(x, kFloats);
  call.check(dim >= -x.rank() && dim < x.rank(), "dim must be an axis of ", x.name, ", got dim ",
             dim, " and ", x);
  call.check(x.shape[dim] % 2 == 0, x.name, " must have an even size along dim ", dim,
             ", got shape ", x.shape);
  return x.shape.with_size(dim, x.shape[dim] / 2);
}

void swi_glu(Call& call, const Tensor& x, int64_t dim, Tensor& y) {
  const Shape half = check_halves(call, x, dim);
  call.output(y, x.dtype, half);
  launch(call, half, dim, x, nullptr, y);
}

void swi_glu_grad(Call& call, const Tensor& dy, const Tensor& x, int64_t dim, Tensor& dx) {
  const Shape half = check_halves(call, x, dim);
  call.check_tensor(dy, {x.dtype}, {half});
  call.output(dx, x.dtype, x.shape);
  launch(call, half, dim, x, dy.data, dx);
}

}  // namespace anynpu::ops
