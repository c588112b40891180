#pragma once

#include "torch/npu_ops/core/op.h"

// The attention of early encoders, which keeps all its scores. Tokens are rows of a matrix.
namespace anynpu::backend::encoder {

// [batch * tokens, heads * size] as `shape`, which is [batch, heads, tokens, size].
inline Tensor split_heads(const Op& op, const Tensor& rows, const Shape& shape) {
  return rows.reshape_symint(op.sym(Shape{shape[0], shape[2], shape[1], shape[3]}))
      .transpose(1, 2)
      .contiguous();
}

inline Tensor join_heads(const Tensor& heads) {
  return heads.transpose(1, 2).flatten(2).flatten(0, 1).contiguous();
}

inline void check_added_mask(const Op& op, In mask, const Shape& scores) {
  op.check_tensor(mask, kFloats);
  op.check(mask.shape.broadcasts_to(scores), mask, " must broadcast to the scores, ", scores);
}

}  // namespace anynpu::backend::encoder
