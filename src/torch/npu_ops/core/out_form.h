#pragma once

#include <string_view>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend {

// The overload `.out` of an operator with one result. Its last argument must be `Tensor(a!) out`.
Record out_form(const Operator& plain, Schema schema, std::string_view examples) noexcept;

inline constexpr const char* kIntoOut = ", *, Tensor(a!) out) -> Tensor(a!)";

}  // namespace anynpu::backend
