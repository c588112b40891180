#include "ops/core/call.h"

#include <algorithm>

namespace anynpu::ops {
namespace {

void check_present(const Call& call, std::string_view argument, const Tensor& tensor) {
  if (!tensor.present()) call.fail(ErrorCode::kPointer, argument, " is required, got none");
}

}  // namespace

void Call::check_dtype(std::string_view argument, const Tensor& tensor,
                       std::initializer_list<DType> allowed) const {
  check_present(*this, argument, tensor);
  if (std::ranges::find(allowed, tensor.dtype) != allowed.end()) return;
  std::string names;
  for (const DType dtype : allowed) names += concat(names.empty() ? "" : " or ", dtype);
  fail(ErrorCode::kType, argument, " must be ", names, ", got ", tensor.dtype);
}

void Call::check_weights(std::string_view argument, const Tensor& weights,
                         const Tensor& values) const {
  if (values.dtype == DType::kFloat32) return check_dtype(argument, weights, {values.dtype});
  check_dtype(argument, weights, {values.dtype, DType::kFloat32});
}

void Call::check_rank(std::string_view argument, const Tensor& tensor, int rank) const {
  check_present(*this, argument, tensor);
  if (tensor.shape.rank() == rank) return;
  throw ShapeError(
      concat(name_, ": ", argument, " must be ", rank, "-D, got shape ", tensor.shape));
}

void Call::check_shape(std::string_view argument, const Tensor& tensor, const Shape& shape) const {
  check_present(*this, argument, tensor);
  if (tensor.shape == shape) return;
  throw ShapeError(
      concat(name_, ": ", argument, " must have shape ", shape, ", got ", tensor.shape));
}

}  // namespace anynpu::ops
