#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <tuple>

#include "torch/maybe_tensor.h"

// What the files of the MoE bindings share.
namespace anynpu::backend::moe {

using at::Tensor;
using MaybeInt = std::optional<int64_t>;
using Tensors2 = std::tuple<Tensor, Tensor>;
using Tensors3 = std::tuple<Tensor, Tensor, Tensor>;
using Tensors4 = std::tuple<Tensor, Tensor, Tensor, Tensor>;

inline std::span<const int64_t> span_of(at::OptionalIntArrayRef values) {
  if (!values.has_value()) return {};
  return {values->data(), values->size()};
}

// For a result that torch_npu allocates even where the operator does not write it.
inline Tensor or_empty(const Tensor& result, const Tensor& like, c10::ScalarType dtype) {
  return result.defined() ? result : like.new_empty({0}, like.options().dtype(dtype));
}

}  // namespace anynpu::backend::moe
