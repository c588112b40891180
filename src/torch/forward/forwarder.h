#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/library.h>

namespace anynpu::backend {

// What a kernel does around the stock one: it may change the arguments and the results.
using StockCall = c10::function_ref<void()>;
using Wrapper = void (*)(const c10::OperatorHandle&, torch::jit::Stack&, StockCall);

// The one kernel behind PyTorch's standard operators: it makes an alias of each npu argument on its
// twin, calls the engine's kernel, and adopts the results.
c10::BoxedKernel make_forwarder(c10::DispatchKey npu_key, Wrapper wrapper = nullptr);

// Gives every ATen operator that the engine implements, and that has no npu kernel yet, one.
void register_forwarders(torch::Library& aten);

}  // namespace anynpu::backend
