#pragma once

#include "torch/npu_ops/core/op.h"

namespace anynpu::backend {

// For the functional form of an operator that writes `argument`: makes `result` a copy of it, and
// returns that copy under the argument's name.
inline Arg copy_into(const Op& op, In argument, Out result) {
  Op::result(result, argument.dtype, argument.shape);
  Arg copy = argument;
  if (!op.traces()) result = copy.value = argument->clone(c10::MemoryFormat::Contiguous);
  return copy;
}

}  // namespace anynpu::backend
