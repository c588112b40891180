#include "ops/norm/rms_norm.h"

#include <algorithm>

#include "ops/norm/kernels.h"

namespace anynpu::ops {
namespace {

// Checks x and gamma, and returns the shape of rstd.
Shape reduced_shape(const Call& call, const Tensor& x, const Tensor& gamma) {
  call.check_dtype("x", x, kFloats);
  call.check_weights("gamma", gamma, x);
  const int kept = x.shape.rank() - gamma.shape.rank();
  call.check(gamma.shape.rank() > 0 && kept >= 0 &&
                 std::ranges::equal(x.shape.sizes().subspan(kept), gamma.shape.sizes()),
             "gamma must match the last axes of x, got gamma ", gamma.shape, " and x ", x.shape);

  Shape reduced = x.shape;
  for (int axis = kept; axis < x.shape.rank(); ++axis) reduced = reduced.with_size(axis, 1);
  return reduced;
}

// Checks the arguments and declares the outputs that all forms have.
RmsNorm plan(Call& call, const Tensor& x, const Tensor& gamma, double epsilon, Tensor& y,
             Tensor& rstd) {
  const Shape reduced = reduced_shape(call, x, gamma);
  call.check(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  call.output("y", y, x.dtype, x.shape);
  call.output("rstd", rstd, DType::kFloat32, reduced);
  return {.rows = reduced.numel(),
          .width = gamma.shape.numel(),
          .dtype = x.dtype,
          .x = x.data,
          .gamma = {gamma.data, gamma.dtype},
          .epsilon = static_cast<float>(epsilon),
          .y = y.data,
          .rstd = rstd.as<float>()};
}

}  // namespace

void rms_norm(Call& call, const Tensor& x, const Tensor& gamma, double epsilon, Tensor& y,
              Tensor& rstd) {
  call.launch(plan(call, x, gamma, epsilon, y, rstd));
}

void gemma_rms_norm(Call& call, const Tensor& x, const Tensor& gamma, double epsilon, Tensor& y,
                    Tensor& rstd) {
  RmsNorm norm = plan(call, x, gamma, epsilon, y, rstd);
  norm.gamma_offset = 1;
  call.launch(norm);
}

void add_rms_norm(Call& call, const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                  double epsilon, Tensor& y, Tensor& rstd, Tensor& sum) {
  call.check_dtype("x1", x1, kFloats);
  call.check_dtype("x2", x2, {x1.dtype});
  call.check_shape("x2", x2, x1.shape);
  RmsNorm norm = plan(call, x1, gamma, epsilon, y, rstd);
  call.output("sum", sum, x1.dtype, x1.shape);
  norm.residual = x2.data;
  norm.sum = sum.data;
  call.launch(norm);
}

void rms_norm_grad(Call& call, const Tensor& dy, const Tensor& x, const Tensor& rstd,
                   const Tensor& gamma, Tensor& dx, Tensor& dgamma) {
  constexpr int64_t kMaxParts = 640;  // Enough blocks to fill a large GPU.
  constexpr int64_t kLeastRowsPerPart = 4;
  const int64_t rows = reduced_shape(call, x, gamma).numel();
  const int64_t width = gamma.shape.numel();
  call.check_dtype("dy", dy, {x.dtype});
  call.check_shape("dy", dy, x.shape);
  call.check_dtype("rstd", rstd, {DType::kFloat32});
  call.check(rstd.shape.numel() == rows, "rstd must have a value for each of the ", rows,
             " rows, got shape ", rstd.shape);

  call.output("dx", dx, x.dtype, x.shape);
  call.output("dgamma", dgamma, DType::kFloat32, gamma.shape);
  if (width == 0) return;
  const int64_t max_parts = std::clamp<int64_t>(rows / kLeastRowsPerPart, 1, kMaxParts);
  call.launch(RmsNormGrad{.rows = rows,
                          .width = width,
                          .dtype = x.dtype,
                          .dy = dy.data,
                          .x = x.data,
                          .rstd = rstd.as<float>(),
                          .gamma = {gamma.data, gamma.dtype},
                          .dx = dx.data,
                          .dgamma = dgamma.as<float>(),
                          .max_parts = max_parts,
                          .part_sums = call.scratch<float>(max_parts * width),
                          .row_dots = call.scratch<float>(rows)});
}

}  // namespace anynpu::ops
