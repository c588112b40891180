#pragma once

#include "torch/npu_ops/core/op.h"

// The products of a layer of experts, for rows that are sorted by expert. Results are allocated by
// the caller. The rows after the last expert's get zeros.
namespace anynpu::backend::moe {

struct Experts {
  Tensor gate_up;  // [experts, hidden, 2 * width]
  Tensor down;     // [experts, width, hidden]
  Tensor tokens;   // int32: the token of each row.
  Tensor probs;    // float32: its weight.
  Tensor ends;     // int32: where each expert's rows end.

  int64_t rows() const { return tokens.size(0); }
  int64_t width() const { return down.size(1); }
};

// `hidden`, the first product, is written if it is defined. Returns each row's output.
Tensor apply_experts(Op& op, const Experts& experts, const Tensor& x, const Tensor& hidden);

struct ExpertGradients {
  Tensor rows;        // Of each row's input.
  Tensor prob_parts;  // float32 [parts, rows], which sum to the gradients of the rows' weights.
  Tensor gate_up;     // Both are given by the caller, or neither.
  Tensor down;
};

// `x` is needed only for the gradients of the experts.
void differentiate_experts(Op& op, const Experts& experts, const Tensor& grad, const Tensor& x,
                           const Tensor& hidden, ExpertGradients& gradients);

}  // namespace anynpu::backend::moe
