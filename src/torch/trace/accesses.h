#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <string_view>

#include "runtime/export.h"
#include "runtime/trace.h"

// Tells the trace which bytes work on tensors touches. Use only while trace::active().
namespace anynpu::backend {

// The bytes of a strided tensor that has elements.
ByteRanges bytes_of(const at::Tensor& tensor);

// For observers of all operators: whether the tensor has elements, in a storage that holds them.
bool is_plain_memory(const at::Tensor& tensor);
// Likewise. Views do not, and composite operators come back through the kernels that they call.
bool touches_bytes(const c10::OperatorHandle& op, c10::DispatchKey backend);

// For work that no forwarded operator, copy or TorchCall does, such as a collective's or compiled
// code's. CPU tensors count as used by the host, at once.
ANYNPU_API void trace_launch(std::string_view name, Stream& stream, at::TensorList reads,
                             at::TensorList writes);

// One dense npu tensor of an operator that announces its start and end by itself.
void trace_use(std::string_view name, Stream& stream, const at::Tensor& tensor, bool writes,
               bool indexed = false);

// One operator, from its start to its end. What it does inside is unseen. Tell of the arguments,
// launch(), run it, then tell of the results and launch() again.
class TracedCall {
 public:
  TracedCall(std::string_view name, Stream& stream);
  TracedCall(const TracedCall&) = delete;
  TracedCall& operator=(const TracedCall&) = delete;
  ~TracedCall();

  void add(const at::Tensor& tensor, bool writes, bool indexed = false);
  // A write, unless the tensor lies in an argument's memory.
  void add_result(const at::Tensor& tensor);
  // A CPU tensor that the stream itself reads or writes.
  void add_pinned(const at::Tensor& tensor, bool writes);

  // Throws if the sanitizer refuses a race.
  void launch();
  // The host has waited for the stream.
  void synchronized();

 private:
  std::string_view name_;
  Stream& stream_;
  const Site* site_;
  c10::SmallVector<trace::Access, 6> accesses_;
  size_t launched_ = 0;
  trace::Unseen inside_;
};

// Runs `copy`, and tells of it as Ascend would do it, whichever waits the engine adds.
void trace_copy(Stream& stream, const at::Tensor& dst, const at::Tensor& src, bool non_blocking,
                c10::function_ref<void()> copy);

}  // namespace anynpu::backend
