#include "ops/rotary/rotary.h"

#include "ops/core/for_each.h"
#include "ops/core/limits.h"
#include "ops/rotary/kernels.h"
#include "runtime/rule_table.h"

namespace anynpu::ops {
namespace {

// Missing axes count as 1.
Outer outer_sizes(const Shape& shape) {
  const auto size = [&](int axis) { return -axis <= shape.rank() ? int64_t{shape[axis]} : 1; };
  return {size(-4), size(-3), size(-2)};
}

RotaryRows rows_of(const Strided& strided) {
  const Shape& shape = strided.tensor.shape;
  const auto stride = [&](int axis) {
    return -axis <= shape.rank() && shape[axis] > 1 ? strided.strides[shape.rank() + axis] : 0;
  };
  return {strided.tensor.data, {stride(-4), stride(-3), stride(-2)}};
}

Size pair_distance(Size width, RotaryMode mode) {
  if (mode == RotaryMode::kInterleave) return 1;
  return width / (mode == RotaryMode::kHalf ? 2 : 4);
}

void check_angle(const Call& call, const Tensor& angle, const Tensor& x) {
  call.check_tensor(angle, {x.dtype});
  call.check(
      angle.rank() > 0 && angle.shape.broadcasts_to(x.shape) && angle.shape[-1] == x.shape[-1],
      angle.name, " must have the last axis of ", x.name, " and broadcast to the others, got ",
      angle, " and ", x);
}

void launch(Call& call, const Strided& x, const Angles& angles, const Strided& out, bool backward) {
  const Shape& shape = x.tensor.shape;
  if (call.traces() || shape.empty()) return;
  call.launch(Rotate{.sizes = outer_sizes(shape),
                     .width = shape[-1],
                     .distance = pair_distance(shape[-1], angles.mode),
                     .backward = backward,
                     .dtype = x.tensor.dtype,
                     .x = rows_of(x),
                     .cos = rows_of(angles.cos),
                     .sin = rows_of(angles.sin),
                     .out = rows_of(out)});
}

void launch_angle_grad(Call& call, const Strided& dy, const Strided& x, Size distance,
                       const Tensor& out) {
  if (call.traces()) return;
  const Outer sizes = outer_sizes(out.shape);
  Outer repeats = outer_sizes(x.tensor.shape);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != 1) repeats[axis] = 1;
  }
  call.launch(AngleGrad{.count = out.numel(),
                        .sizes = sizes,
                        .repeats = repeats,
                        .width = out.shape[-1],
                        .distance = distance,
                        .dy = rows_of(dy),
                        .x = rows_of(x),
                        .out = {out.data, out.dtype}});
}

Angles angles_of(const Call& call, const Tensor& cos, const Tensor& sin, int64_t mode) {
  call.check(mode == 0 || mode == 1, "mode must be 0 (half) or 1 (interleave), got ", mode);
  return {Strided(cos), Strided(sin), static_cast<RotaryMode>(mode)};
}

// Whether the manual has a layout for these shapes: an axis for S, and the other axes along which
// the angles vary.
bool is_listed_layout(const Shape& x, const Shape& cos, RotaryMode mode, bool learns_angles) {
  const int axes = x.rank() - 1;
  const auto fits = [&](int sequence, unsigned varying) {
    int64_t product = 1, largest = 1;
    for (int axis = 0; axis < axes; ++axis) {
      const int64_t size = x[axis];
      const bool varies = axis == sequence || ((varying >> axis) & 1U) != 0;
      if (cos[axis] != (varies ? size : 1)) return false;
      if (axis == sequence) continue;
      product *= size;
      largest = std::max(largest, size);
    }
    if (mode != RotaryMode::kHalf) return varying == 0 && product < 1000;
    return largest < 1000 && (!learns_angles || product <= 1024);
  };
  for (int sequence = 0; sequence < (axes == 3 ? 3 : 1); ++sequence) {
    const unsigned batch = sequence > 0 ? 1 : 2;
    if (fits(sequence, 0) || fits(sequence, batch) || fits(sequence, 7)) return true;
  }
  return false;
}

}  // namespace

void check_rotation(const Call& call, const Tensor& x, const Angles& angles) {
  constexpr int64_t kMaxWidth = 894;
  call.check_tensor(x, kFloats);
  call.check_rank(x, 3, 4);
  const int64_t multiple = angles.mode == RotaryMode::kQuarter ? 4 : 2;
  call.check(x.shape[-1] % multiple == 0, "the last axis of ", x.name, " must be a multiple of ",
             multiple, ", got shape ", x.shape);
  const Tensor& cos = angles.cos.tensor;
  const Tensor& sin = angles.sin.tensor;
  check_angle(call, cos, x);
  check_angle(call, sin, x);
  call.limit(rules::kRotaryShape,
             x.shape[-1] <= kMaxWidth && cos.shape == sin.shape && cos.rank() == x.rank(), "got ",
             x, ", ", cos, " and ", sin);
}

void limit_layout(const Call& call, const Tensor& x, const Angles& angles, bool learns_angles) {
  const Tensor& cos = angles.cos.tensor;
  if (cos.rank() != x.rank() || !chip_is(kA2 | kA3)) return;
  const bool is_bnsd = angles.mode == RotaryMode::kHalf && x.rank() == 4 && cos.shape[1] == 1 &&
                       x.shape[1] > 1 && cos.shape[2] > 1;
  call.limit(rules::kRotaryLayout, !is_bnsd || x.shape[0] * x.shape[1] <= 8 * x.shape[2],
             "when input is BNSD layout, B * N must be at most 8 * S, got ", x);
  call.limit(rules::kRotaryShape,
             call.traces() || is_listed_layout(x.shape, cos.shape, angles.mode, learns_angles),
             "got ", x, " and ", cos);
}

void rotate(Call& call, const Strided& x, const Angles& angles, Tensor& y) {
  check_rotation(call, x.tensor, angles);
  call.output(y, x.tensor.dtype, x.tensor.shape);
  launch(call, x, angles, Strided(y), /*backward=*/false);
}

void rotate_in_place(Call& call, const Strided& x, const Angles& angles) {
  check_rotation(call, x.tensor, angles);
  launch(call, x, angles, x, /*backward=*/false);
}

void rotate_grad(Call& call, const Strided& dy, const Angles& angles, const Strided& x, Tensor& dx,
                 Tensor& dcos, Tensor& dsin) {
  const DType dtype = dy.tensor.dtype;
  const Shape& shape = dy.tensor.shape;
  call.check_tensor(dy.tensor, kFloats);
  check_rotation(call, dy.tensor, angles);
  call.output(dx, dtype, shape);
  if (x.tensor.present()) {
    call.check_tensor(x.tensor, {dtype}, {shape});
    limit_layout(call, dy.tensor, angles, /*learns_angles=*/true);
    call.output(dcos, dtype, angles.cos.tensor.shape);
    call.output(dsin, dtype, angles.sin.tensor.shape);
    launch_angle_grad(call, dy, x, 0, dcos);
    launch_angle_grad(call, dy, x, pair_distance(shape[-1], angles.mode), dsin);
  }
  launch(call, dy, angles, Strided(dx), /*backward=*/true);
}

void rotary_position_embedding(Call& call, const Tensor& x, const Tensor& cos, const Tensor& sin,
                               int64_t mode, Tensor& y) {
  const Angles angles = angles_of(call, cos, sin, mode);
  check_rotation(call, x, angles);
  limit_layout(call, x, angles, /*learns_angles=*/false);
  rotate(call, Strided(x), angles, y);
}

void rotary_position_embedding_grad(Call& call, const Tensor& dy, const Tensor& cos,
                                    const Tensor& sin, const Tensor& x, int64_t mode, Tensor& dx,
                                    Tensor& dcos, Tensor& dsin) {
  rotate_grad(call, Strided(dy), angles_of(call, cos, sin, mode), Strided(x), dx, dcos, dsin);
}

}  // namespace anynpu::ops
