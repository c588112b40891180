#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "runtime/stream.h"
#include "torch/forward/operator_traits.h"

// Standard operators on a stream that is capturing.
namespace anynpu::backend {

// Throws if the call would make the host wait on an accelerator.
void check_capturable(const c10::OperatorHandle& op, const OperatorTraits& traits,
                      const Stream& stream, const torch::jit::Stack& stack);

// On the host: records a call that PyTorch cannot size ahead, and leaves its results on the stack.
void record_call(const c10::OperatorHandle& op, const OperatorTraits& traits, Stream& stream,
                 torch::jit::Stack& stack);

}  // namespace anynpu::backend
