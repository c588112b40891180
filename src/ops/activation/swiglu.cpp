#include "ops/activation/swiglu.h"

#include "ops/activation/kernels.h"

namespace anynpu::ops {
namespace {

int axis_of(const Shape& shape, int64_t dim) {
  return static_cast<int>(dim < 0 ? dim + shape.rank() : dim);
}

void launch(Call& call, const Shape& half, int64_t dim, const Tensor& x, const void* dy,
            const Tensor& out) {
  if (half.numel() == 0) return;
  const int64_t width = Shape(half.sizes().subspan(axis_of(half, dim))).numel();
  call.launch(SwiGlu{.rows = half.numel() / width,
                     .width = width,
                     .dtype = x.dtype,
                     .x = x.data,
                     .dy = dy,
                     .out = out.data});
}

}  // namespace

Shape check_halves(const Call& call, const Tensor& x, int64_t dim) {
  call.check_dtype("x", x, kFloats);
  const int rank = x.shape.rank();
  call.check(dim >= -rank && dim < rank, "dim must be an axis of x, got dim ", dim, " and x ",
             x.shape);
  const int axis = axis_of(x.shape, dim);
  call.check(x.shape[axis] % 2 == 0, "x must have an even size along dim ", dim, ", got shape ",
             x.shape);
  return x.shape.with_size(axis, x.shape[axis] / 2);
}

void swiglu(Call& call, const Tensor& x, int64_t dim, Tensor& y) {
  const Shape half = check_halves(call, x, dim);
  call.output("y", y, x.dtype, half);
  launch(call, half, dim, x, nullptr, y);
}

void swiglu_grad(Call& call, const Tensor& dy, const Tensor& x, int64_t dim, Tensor& dx) {
  const Shape half = check_halves(call, x, dim);
  call.check_dtype("dy", dy, {x.dtype});
  call.check_shape("dy", dy, half);
  call.output("dx", dx, x.dtype, x.shape);
  launch(call, half, dim, x, dy.data, dx);
}

}  // namespace anynpu::ops
