#pragma once

#include "ops/core/call.h"
#include "ops/core/strided.h"

// Root-mean-square normalisation over the last axes of x, which are those of gamma. rstd is
// float32, with those axes kept as 1.
namespace anynpu::ops {

ANYNPU_API void rms_norm(Call& call, const Tensor& x, const Tensor& gamma, double epsilon,
                         Tensor& y, Tensor& rstd);

// The same for an x whose first axis may have any stride, if gamma does not span that axis.
ANYNPU_API void rms_norm_of_slice(Call& call, const Strided& x, const Tensor& gamma, double epsilon,
                                  Tensor& y, Tensor& rstd);

// Scales by 1 + gamma.
ANYNPU_API void gemma_rms_norm(Call& call, const Tensor& x, const Tensor& gamma, double epsilon,
                               Tensor& y, Tensor& rstd);

// Normalises sum = x1 + x2, as rounded to their dtype.
ANYNPU_API void add_rms_norm(Call& call, const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                             double epsilon, Tensor& y, Tensor& rstd, Tensor& sum);

// dgamma is float32.
ANYNPU_API void rms_norm_grad(Call& call, const Tensor& dy, const Tensor& x, const Tensor& rstd,
                              const Tensor& gamma, Tensor& dx, Tensor& dgamma);

}  // namespace anynpu::ops
