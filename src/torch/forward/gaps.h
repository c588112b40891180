#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string_view>

#include "runtime/export.h"
#include "torch/forward/forwarder.h"
#include "torch/forward/operator_rules.h"

// Dtypes that Ascend computes in, and for which the engine has no kernel, or none of usable speed.
// Such a call is computed in a wider dtype, and rounded once.
namespace anynpu::backend {

struct Gap;

class OperatorGap {
 public:
  OperatorGap() = default;
  // `op` is a schema's name, such as "aten::dot".
  ANYNPU_API explicit OperatorGap(std::string_view op);

  DTypeSet dtypes() const { return dtypes_; }

  // Makes the call, unless it is one for the engine's own kernel after all.
  bool fill(const c10::OperatorHandle& op, torch::jit::Stack& stack) const;

  // For a composite, whose steps autograd may record.
  void call_composite(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                      StockCall call) const;

 private:
  std::optional<c10::ScalarType> dtype_to_widen(const c10::OperatorHandle& op,
                                                const torch::jit::Stack& stack) const;

  const Gap* gap_ = nullptr;
  DTypeSet dtypes_ = 0;
};

// Makes the call with `wide` in place of the dtype `narrow`, then casts what it wrote or made.
void call_widened(const c10::OperatorHandle& op, torch::jit::Stack& stack, c10::ScalarType narrow,
                  c10::ScalarType wide, StockCall call);

}  // namespace anynpu::backend
