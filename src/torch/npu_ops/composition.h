#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "torch/npu_ops/torch_call.h"

namespace anynpu::backend {

using ScalarTypes = std::initializer_list<c10::ScalarType>;
inline constexpr ScalarTypes kFloatTypes = {at::kFloat, at::kHalf, at::kBFloat16};
inline constexpr ScalarTypes kHalfTypes = {at::kHalf, at::kBFloat16};

// Undefined if absent.
inline at::Tensor given(const MaybeTensor& tensor) { return tensor.value_or(at::Tensor()); }

// A call of an operator that is made of ATen's operators. Autocast is off while it lasts, since the
// operator chooses its own precision. The checks also work on fake tensors with symbolic sizes.
class Composition final : public TorchCall {
 public:
  using Shapes = std::initializer_list<c10::SymIntArrayRef>;  // In a variable it would dangle.

  using TorchCall::TorchCall;

  // A dense tensor on the call's device, with one of these dtypes and, if any are named, shapes.
  void expect(std::string_view argument, const at::Tensor& tensor, ScalarTypes dtypes,
              Shapes shapes = {}) const;
  void expect_if_given(std::string_view argument, const at::Tensor& tensor, ScalarTypes dtypes,
                       Shapes shapes = {}) const;
  void expect_rank(std::string_view argument, const at::Tensor& tensor, int64_t least,
                   int64_t most) const;
  // `when` completes "<argument> is not supported".
  void unsupported(std::string_view argument, bool used, std::string_view when = {}) const;

  // The dtype that an `int` argument names, or `fallback` for None.
  c10::ScalarType dtype_argument(std::string_view argument, std::optional<int64_t> number,
                                 c10::ScalarType fallback, ScalarTypes allowed) const;

  // The values of an integer tensor. Waits for the stream.
  std::vector<int64_t> read(const at::Tensor& tensor) const;
  // The same if that needs no wait, which is on an idle stream of the host engine, else nothing.
  std::vector<int64_t> peek(const at::Tensor& tensor) const;

 private:
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::DispatchKey::AutocastPrivateUse1};
};

}  // namespace anynpu::backend
