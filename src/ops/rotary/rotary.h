#pragma once

#include <cstdint>

#include "ops/core/call.h"
#include "ops/core/strided.h"

// Rotary position embedding: x * cos + R(x) * sin along the last axis, where R turns each pair of
// values (a, b) into (-b, a). x is 3-D or 4-D, and cos and sin broadcast to it. The last axis of
// every Strided argument must be contiguous.
namespace anynpu::ops {

// Where the two values of a pair are. The numbers are the C API's.
enum class RotaryMode : uint8_t {
  kHalf = 0,        // In the two halves of the axis.
  kInterleave = 1,  // Next to each other.
  kQuarter = 2,     // As kHalf, within each half.
};

struct Angles {
  Strided cos;
  Strided sin;
  RotaryMode mode = RotaryMode::kHalf;
};

ANYNPU_API void check_rotation(const Call& call, const Tensor& x, const Angles& angles);
// What Ascend asks further of npu_rotary_mul and its gradient, once that check has passed.
ANYNPU_API void limit_layout(const Call& call, const Tensor& x, const Angles& angles,
                             bool learns_angles);

ANYNPU_API void rotate(Call& call, const Strided& x, const Angles& angles, Tensor& y);

ANYNPU_API void rotate_in_place(Call& call, const Strided& x, const Angles& angles);

// dcos and dsin are computed only if x is present.
ANYNPU_API void rotate_grad(Call& call, const Strided& dy, const Angles& angles, const Strided& x,
                            Tensor& dx, Tensor& dcos, Tensor& dsin);

// The same as the C API has them, with modes 0 and 1.
ANYNPU_API void rotary_position_embedding(Call& call, const Tensor& x, const Tensor& cos,
                                          const Tensor& sin, int64_t mode, Tensor& y);
ANYNPU_API void rotary_position_embedding_grad(Call& call, const Tensor& dy, const Tensor& cos,
                                               const Tensor& sin, const Tensor& x, int64_t mode,
                                               Tensor& dx, Tensor& dcos, Tensor& dsin);

}  // namespace anynpu::ops
