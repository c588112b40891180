#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>

#include "runtime/export.h"
#include "torch/forward/operator_rules.h"

// What sets the results of most operators on Ascend apart from PyTorch's: they are contiguous, and
// on some chips they saturate.
namespace anynpu::backend {

// In this scope, the calling thread's operators give PyTorch's results: strides, infinities, gelu,
// indices and masks. It is for the steps of what is one kernel on Ascend.
class ANYNPU_API PyTorchResults {
 public:
  PyTorchResults();
  PyTorchResults(const PyTorchResults&) = delete;
  PyTorchResults& operator=(const PyTorchResults&) = delete;
  ~PyTorchResults();

  static bool active();
};

// The same, for steps that are not the user's at all, and so meet no rule on operators either.
struct OwnSteps {
  OwnOperatorScope rules;
  PyTorchResults results;
};

// Whether the new tensors that the operator returns are contiguous under today's rules. Fake
// tensors ask this too.
ANYNPU_API bool gives_contiguous(const c10::OperatorHandle& op);

// How one operator's results differ.
struct ResultForm {
  ResultForm() = default;
  explicit ResultForm(const c10::OperatorHandle& op);

  // Gives them that form. Those that the caller passed as `out` keep their strides.
  void finish(std::span<c10::IValue> results) const;

  bool contiguous = false;
  // Its kernel writes an output of any strides as it goes, so no copy need follow.
  bool elementwise = false;
  bool saturated = false;
};

// Whether an elementwise kernel may lay its result out otherwise than by rows.
class OperandOrder {
 public:
  void see(const at::Tensor& operand);
  void see(const c10::Scalar& /*operand*/) const {}
  bool permutes() const { return permuted_ && !led_by_rows_; }

 private:
  int64_t first_count_ = -1;
  bool led_by_rows_ = false;  // The first operand decides, unless it is broadcast.
  bool permuted_ = false;
};

// Gives an npu kernel to PyTorch's composites that copy the strides of their input.
void register_contiguous_composites(torch::Library& aten);

}  // namespace anynpu::backend
