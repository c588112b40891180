#include "ops/moe/checks.h"

#include "runtime/rule_table.h"

namespace anynpu::ops::moe {

Matrix check_matrix(const Call& call, const Tensor& tensor, DTypes dtypes) {
  call.check_tensor(tensor, dtypes);
  call.check_rank(tensor, 2);
  call.check(tensor.shape[0] <= kMaxIndexed, tensor.name, " can have at most ", kMaxIndexed,
             " rows, got shape ", tensor.shape);
  return {tensor.shape[0], tensor.shape[1]};
}

Matrix check_expanded(const Call& call, const Tensor& tensor, bool padded) {
  if (!padded) return check_matrix(call, tensor);
  call.check_rank(tensor, 3);
  Tensor flat = tensor;
  flat.shape = {tensor.shape[0] * tensor.shape[1], tensor.shape[2]};
  return check_matrix(call, flat);
}

Size check_index(const Call& call, const Tensor& tensor) {
  call.check_tensor(tensor, {DType::kInt32});
  call.check_rank(tensor, 1);
  call.check(tensor.shape[0] <= kMaxIndexed, tensor.name, " can have at most ", kMaxIndexed,
             " entries, got ", tensor.shape[0]);
  return tensor.shape[0];
}

void check_weights(const Call& call, const Tensor& weights, const Shape& shape, DType row_dtype) {
  call.check_tensor(weights, kFloats, {shape});
  call.limit(rules::kMoeWeightDtype,
             weights.dtype == row_dtype ||
                 (weights.dtype == DType::kFloat32 && row_dtype == DType::kBFloat16),
             weights.name, " is ", weights.dtype, " while the tokens are ", row_dtype);
}

Size count_tokens(const Call& call, Size slots, Size topk) {
  call.check(topk >= 1 && slots % topk == 0, "topk must be positive and divide the ", slots,
             " indices, got ", topk);
  return slots / topk;
}

void limit_empty(const Call& call, const Tensor& tensor) {
  call.limit(rules::kMoeEmptyTensor, !tensor.shape.empty(), tensor.name, " has shape ",
             tensor.shape);
}

}  // namespace anynpu::ops::moe
