#include "ops/moe/checks.h"

#include "runtime/rule_table.h"

namespace anynpu::ops::moe {

void check_between(const Call& call, std::string_view what, int64_t value, int64_t low,
                   int64_t high) {
  call.check(value >= low && value <= high, what, " must be from ", low, " to ", high, ", got ",
             value);
}

Matrix check_matrix(const Call& call, std::string_view argument, const Tensor& tensor,
                    std::initializer_list<DType> dtypes) {
  call.check_dtype(argument, tensor, dtypes);
  call.check_rank(argument, tensor, 2);
  call.check(tensor.shape[0] <= kMaxIndexed, argument, " can have at most ", kMaxIndexed,
             " rows, got shape ", tensor.shape);
  return {tensor.shape[0], tensor.shape[1]};
}

Matrix check_expanded(const Call& call, std::string_view argument, const Tensor& tensor,
                      bool padded) {
  if (!padded) return check_matrix(call, argument, tensor);
  call.check_dtype(argument, tensor, kFloats);
  call.check_rank(argument, tensor, 3);
  return check_matrix(
      call, argument,
      {tensor.data, tensor.dtype, {tensor.shape[0] * tensor.shape[1], tensor.shape[2]}});
}

int64_t check_index(const Call& call, std::string_view argument, const Tensor& tensor) {
  call.check_dtype(argument, tensor, {DType::kInt32});
  call.check_rank(argument, tensor, 1);
  call.check(tensor.shape[0] <= kMaxIndexed, argument, " can have at most ", kMaxIndexed,
             " entries, got ", tensor.shape[0]);
  return tensor.shape[0];
}

void check_tensor(const Call& call, std::string_view argument, const Tensor& tensor,
                  std::initializer_list<DType> dtypes, const Shape& shape) {
  call.check_dtype(argument, tensor, dtypes);
  call.check_shape(argument, tensor, shape);
}

void check_weights(const Call& call, std::string_view argument, const Tensor& weights,
                   const Shape& shape, DType row_dtype) {
  check_tensor(call, argument, weights, kFloats, shape);
  call.limit(rules::kMoeWeightDtype,
             weights.dtype == row_dtype ||
                 (weights.dtype == DType::kFloat32 && row_dtype == DType::kBFloat16),
             argument, " is ", weights.dtype, " while the tokens are ", row_dtype);
}

int64_t count_tokens(const Call& call, int64_t slots, int64_t topk) {
  call.check(topk >= 1 && slots % topk == 0, "topk must be positive and divide the ", slots,
             " indices, got ", topk);
  return slots / topk;
}

void limit_empty(const Call& call, std::string_view argument, const Tensor& tensor) {
  call.limit(rules::kMoeEmptyTensor, tensor.shape.numel() > 0, argument, " has shape ",
             tensor.shape);
}

}  // namespace anynpu::ops::moe
