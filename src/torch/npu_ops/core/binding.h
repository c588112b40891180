#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <string_view>
#include <vector>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend {

// What calls need of a record, worked out once. Arguments go by their position.
struct Binding {
  // A tensor, or a list of them.
  struct Slot {
    size_t position;
    std::string_view name;
    bool optional;
    bool written;
    bool on_cpu;
  };

  Binding(const Record& declared, const c10::OperatorHandle& op);

  const c10::FunctionSchema& schema() const { return handle.schema(); }
  size_t position_of(std::string_view argument) const;
  std::span<c10::IValue> arguments_on(torch::jit::Stack& stack) const {
    return std::span(stack).last(schema().arguments().size());
  }

  // Calls `visit(slot, tensor)` for each tensor, and once with an undefined one for None.
  template <class Visit>
  void for_each_tensor(std::span<const c10::IValue> values, const Visit& visit) const {
    for (const Slot& slot : slots) {
      const c10::IValue& value = values[slot.position];
      if (!value.isList()) {
        visit(slot, Arguments::tensor_in(value));
        continue;
      }
      for (const c10::IValue& one : value.toListRef()) visit(slot, Arguments::tensor_in(one));
    }
  }

  const Record& record;
  c10::OperatorHandle handle;
  std::string_view name;  // Without its namespace or overload.
  std::vector<Slot> slots;
  std::vector<size_t> parameters;
  std::vector<size_t> unsupported;
  bool writes = false;
};

// The kernel that records a call for autograd.
c10::BoxedKernel make_autograd_kernel(const Binding& binding);

}  // namespace anynpu::backend
