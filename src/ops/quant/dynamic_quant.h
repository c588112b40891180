#pragma once

#include "ops/core/call.h"

namespace anynpu::ops {

// Quantises each row of x * smooth_scales with a float32 scale of its own, which maps the largest
// size to 127, or with `int4` to 7. Eight int4 values share an int32. With group_index, the
// cumulative ends of groups of rows, smooth_scales has a row for each group. Both are optional.
ANYNPU_API void quantize_rows(Call& call, const Tensor& x, const Tensor& smooth_scales,
                              const Tensor& group_index, bool int4, Tensor& y, Tensor& scale);

// Likewise to any 8-bit dtype or int4. The largest size becomes `target`, or for 0 the dtype's.
ANYNPU_API void quantize_rows_to(Call& call, const Tensor& x, const Tensor& smooth_scales,
                                 const Tensor& group_index, DType dtype, float target, Tensor& y,
                                 Tensor& scale);

// The same as the C API has it.
ANYNPU_API void dynamic_quant(Call& call, const Tensor& x, const Tensor& smooth_scales, Tensor& y,
                              Tensor& scale);

}  // namespace anynpu::ops
