#include "ops/norm/rms_norm.h"

#include <algorithm>
#include <optional>

#include "ops/core/limits.h"
#include "ops/norm/kernels.h"

namespace anynpu::ops {
namespace {

// Checks x and gamma, and returns the shape of rstd.
Shape reduced_shape(const Call& call, const Tensor& x, const Tensor& gamma) {
  call.check_tensor(x, kFloats);
  call.check_tensor(gamma, {x.dtype, DType::kFloat32});
  const int kept = x.rank() - gamma.rank();
  call.check(gamma.rank() > 0 && kept >= 0 && x.shape.from(kept) == gamma.shape,
             "gamma must match the last axes of ", x.name, ", got ", gamma, " and ", x);

  Shape reduced = x.shape;
  for (int axis = kept; axis < x.rank(); ++axis) reduced = reduced.with_size(axis, 1);
  return reduced;
}

// With a `residual`, it normalises sum = x + residual.
void normalize(Call& call, const Tensor& x, const Tensor& residual, const Tensor& gamma,
               float gamma_offset, double epsilon, Tensor& y, Tensor& rstd, Tensor* sum = nullptr,
               std::optional<int64_t> first_stride = {}) {
  const Shape reduced = reduced_shape(call, x, gamma);
  call.check(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  if (sum != nullptr) call.check_tensor(residual, {x.dtype}, {x.shape});
  const bool is_plain = sum == nullptr && gamma_offset == 0;
  if (!is_plain || chip_is(kBeforeA2)) limit_to_dtype_of(call, gamma, x);
  if (!is_plain) limit_to_nonempty(call, x);
  call.limit(rules::kFusedForm,
             !is_plain || !chip_is(k310P) || call.traces() || x.shape[-1] * size_of(x.dtype) >= 32,
             "on the 310P, the last axis should have at least 32 bytes, got ", x);
  call.output(y, x.dtype, x.shape);
  call.output(rstd, DType::kFloat32, reduced);
  if (sum != nullptr) call.output(*sum, x.dtype, x.shape);
  if (call.traces()) return;

  const bool has_gaps =
      first_stride && !x.shape.empty() && *first_stride != x.shape.from(1).numel();
  call.launch(RmsNorm{.rows = reduced.numel(),
                      .width = gamma.numel(),
                      .dtype = x.dtype,
                      .x = x.data,
                      .gamma = {gamma.data, gamma.dtype},
                      .gamma_offset = gamma_offset,
                      .epsilon = static_cast<float>(epsilon),
                      .y = y.data,
                      .rstd = rstd.as<float>(),
                      .residual = residual.data,
                      .sum = sum != nullptr ? sum->data : nullptr,
                      .run = has_gaps ? int64_t{reduced.from(1).numel()} : 0,
                      .run_stride = has_gaps ? *first_stride : 0});
}

}  // namespace

void rms_norm(Call& call, const Tensor& x, const Tensor& gamma, double epsilon, Tensor& y,
              Tensor& rstd) {
  normalize(call, x, {}, gamma, /*gamma_offset=*/0, epsilon, y, rstd);
}

void rms_norm_of_slice(Call& call, const Strided& x, const Tensor& gamma, double epsilon, Tensor& y,
                       Tensor& rstd) {
  normalize(call, x.tensor, {}, gamma, /*gamma_offset=*/0, epsilon, y, rstd, nullptr, x.strides[0]);
}

void gemma_rms_norm(Call& call, const Tensor& x, const Tensor& gamma, double epsilon, Tensor& y,
                    Tensor& rstd) {
  limit_to_newer_chips(call);
  normalize(call, x, {}, gamma, /*gamma_offset=*/1, epsilon, y, rstd);
}

void add_rms_norm(Call& call, const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                  double epsilon, Tensor& y, Tensor& rstd, Tensor& sum) {
  normalize(call, x1, x2, gamma, /*gamma_offset=*/0, epsilon, y, rstd, &sum);
}

void rms_norm_grad(Call& call, const Tensor& dy, const Tensor& x, const Tensor& rstd,
                   const Tensor& gamma, Tensor& dx, Tensor& dgamma) {
  constexpr int64_t kMaxParts = 640;  // Enough blocks to fill a large GPU.
  constexpr int64_t kLeastRowsPerPart = 4;
  const Size rows = reduced_shape(call, x, gamma).numel();
  const Size width = gamma.numel();
  call.check_tensor(dy, {x.dtype}, {x.shape});
  call.check_tensor(rstd, {DType::kFloat32});
  call.check(rstd.numel() == rows, "rstd must have a value for each of the ", rows,
             " rows, got shape ", rstd.shape);

  call.output(dx, x.dtype, x.shape);
  call.output(dgamma, DType::kFloat32, gamma.shape);
  if (call.traces() || width == 0) return;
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
