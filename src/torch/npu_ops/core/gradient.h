#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/rules.h"
#include "torch/npu_ops/core/arguments.h"

namespace anynpu::backend {

// What a backward pass has of its call. Arguments that are tensors are None unless they were saved.
class Saved : public Arguments {
 public:
  Saved(const c10::FunctionSchema& schema, std::span<const c10::IValue> values,
        std::span<const at::Tensor> grads)
      : Arguments(schema, values),
        results_(values.subspan(schema.arguments().size())),
        grads_(grads) {}

  const c10::IValue& result(size_t index) const { return results_[index]; }
  // Of one of Gradient::results. Undefined if that was not used, though another was.
  const at::Tensor& grad(size_t index = 0) const { return grads_[index]; }
  // Of a tensor that was saved, or whose shape was.
  std::vector<c10::SymInt> shape(std::string_view name) const { return shape_in((*this)[name]); }
  std::vector<c10::SymInt> result_shape(size_t index) const { return shape_in(results_[index]); }

 private:
  static std::vector<c10::SymInt> shape_in(const c10::IValue& value) {
    return value.isTensor() ? value.toTensor().sym_sizes().vec() : value.toSymIntVector();
  }

  std::span<const c10::IValue> results_;
  std::span<const at::Tensor> grads_;
};

// An operator's derivative. Whatever it leaves out raises in the backward pass, unless the gradient
// that arrives is zero: other results, other inputs, arguments that are written, and without a
// formula the whole operator.
struct Gradient {
  std::string_view inputs;
  std::string_view results = "0";
  // Arguments, `argument.shape`, and results by their number. `a?b` saves a only if b is given, and
  // `a!b` only if b needs a gradient.
  std::string_view saves;
  // A gradient for each of `inputs`, by calls that can be traced. Autograd casts them.
  std::vector<at::Tensor> (*formula)(const Saved&) = nullptr;
};

// A step of a formula that refuses, under `rule` if there is one, unless all values are zero. It
// returns a zero, to be added to a gradient so that a compiler keeps the step.
at::Tensor expect_zeros(const at::Tensor& values, const std::string& message, const Rule* rule);

}  // namespace anynpu::backend
