#pragma once

#include <cstdint>

#include "ops/core/call.h"

// silu(a) * b, where a and b are the first and the second half of x along `dim`.
namespace anynpu::ops {

ANYNPU_API void swi_glu(Call& call, const Tensor& x, int64_t dim, Tensor& y);

ANYNPU_API void swi_glu_grad(Call& call, const Tensor& dy, const Tensor& x, int64_t dim,
                             Tensor& dx);

// Checks that x is of floats and can be split in two along `dim`. Returns the shape of a half.
ANYNPU_API Shape check_halves(const Call& call, const Tensor& x, int64_t dim);

}  // namespace anynpu::ops
