#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <string_view>

#include "ops/index/kernels.h"
#include "runtime/stream.h"

// Given an index that is out of range, PyTorch's CUDA kernels end the context, and some of its CPU
// kernels write astray. So indices are screened first. Those on the CPU are read, and the error is
// thrown in place of the kernel. For those on a GPU, one launch reports it and makes a safe copy.
namespace anynpu::backend {

// The arguments of one call, which are the engine's tensors by now.
class IndexScreen {
 public:
  IndexScreen(std::string_view op, const c10::FunctionSchema& schema, Stream& stream,
              torch::jit::Stack& stack);

  c10::IValue& operator[](std::string_view argument) const;
  const at::Tensor& tensor(std::string_view argument) const { return (*this)[argument].toTensor(); }

  // Gives what to use in place of `indices`, once launch() has been called. `rule` is as for
  // make_reporter(). What is no list of integers is left for the operator to refuse.
  at::Tensor add(const at::Tensor& indices, const ops::IndexRange& range, std::string_view rule);
  // The same for an argument, which may be None.
  void replace(std::string_view argument, const ops::IndexRange& range, std::string_view rule);
  void launch();

  // Does the work of index_copy_, if that is small and sound and on a GPU.
  bool try_copy_slices(std::string_view rule);

 private:
  std::string_view op_;
  const c10::FunctionSchema& schema_;
  Stream& stream_;
  std::span<c10::IValue> values_;
  ops::ScreenIndices kernel_;
  c10::SmallVector<at::Tensor, 4> held_;  // Two for each of the kernel's parts.
};

struct IndexRule {
  std::string_view op;  // Without namespace, overload, or an underscore at the end.
  void (*screen)(IndexScreen& call);
  // Autograd passes the indices that the forward pass chose, which are many and need no check.
  bool trusts_autograd = false;
};

inline constexpr std::string_view kIndexOutOfBounds =
    "index {value} is out of bounds for a dimension of size {bound}";

// Null for an operator that takes no indices.
const IndexRule* index_rule_of(std::string_view family);

// In this scope, errors about indices name `op`, and not the operator that it is made of.
class OuterOperator {
 public:
  explicit OuterOperator(std::string_view op);
  OuterOperator(const OuterOperator&) = delete;
  OuterOperator& operator=(const OuterOperator&) = delete;
  ~OuterOperator();

 private:
  std::string_view outer_;
};

// The engine's kernel for one call, behind its screen. It is made at the call, and may run later.
class GuardedKernel {
 public:
  GuardedKernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, const IndexRule* rule)
      : op_(op), keys_(keys) {
    if (rule != nullptr) adopt(*rule);
  }

  // Inside an EngineScope.
  void operator()(Stream& stream, torch::jit::Stack& stack) const {
    if (rule_ == nullptr || screen(stream, stack)) op_.redispatchBoxed(keys_, &stack);
  }

 private:
  void adopt(const IndexRule& rule);
  // False if that has done the operator's work too.
  bool screen(Stream& stream, torch::jit::Stack& stack) const;

  c10::OperatorHandle op_;
  c10::DispatchKeySet keys_;
  const IndexRule* rule_ = nullptr;
  std::string_view name_;
};

}  // namespace anynpu::backend
