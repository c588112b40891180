#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "torch/forward/gaps.h"
#include "torch/forward/operator_rules.h"
#include "torch/forward/results.h"

namespace anynpu::backend {

struct IndexRule;

// What the forwarder needs to know of an operator. Read from its schema, once.
struct OperatorTraits {
  struct Argument {
    enum class Kind : uint8_t { kTensor, kTensorList, kGenerator, kDevice };

    size_t position;
    Kind kind;
    bool written;
    bool may_be_on_cpu;  // At any rank, as indices and lengths may.
    bool indexed;        // An index or a mask chooses the elements that are used.
  };

  // How a call gets onto a host stream that is busy.
  enum class Queueing : uint8_t {
    kNever,       // It waits for the stream, and runs on the caller.
    kThroughOut,  // Its meta function makes the outputs, then calls the out= overload.
    kIfPresized,  // It is such an overload: queued when called that way.
    kAlways,      // It writes in place and cannot change a shape.
  };

  OperatorTraits(const c10::OperatorHandle& op, c10::DispatchKey npu_key);

  std::string_view name;    // Such as "aten::add_"; lives as long as the operator.
  std::string_view family;  // Such as "aten::add", for all of add, add_ and add.out.
  size_t argument_count;
  size_t return_count;
  std::vector<Argument> arguments;  // Only those that the forwarder replaces.
  Queueing queueing = Queueing::kNever;
  const IndexRule* index_rule = nullptr;
  ResultForm results;
  OperatorGap gap;
  bool synchronizes;  // The host needs a result's value or shape.
  bool draws_without_generator;
  bool reads_requires_grad;  // It may, to save more for the backward pass.
  OperatorRules rules;
};

// Whether a meta function makes or checks its outputs, and its out= overload fills them.
bool is_structured(const c10::OperatorHandle& op);

}  // namespace anynpu::backend
