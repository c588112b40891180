#pragma once

#include <c10/util/SmallVector.h>

#include <string_view>
#include <vector>

#include "ops/core/call.h"
#include "ops/core/strided.h"
#include "torch/npu_ops/core/describe.h"

namespace anynpu::backend {

// A tensor as checks see it, and as ATen does. It has no `data`: kernels get that from dense().
struct Arg : ops::Tensor {
  at::Tensor value;  // Undefined if absent.

  const at::Tensor& operator*() const { return value; }
  const at::Tensor* operator->() const { return &value; }
};

// Runs the functions of src/ops on PyTorch's tensors.
class ANYNPU_API TorchCall : public ops::Call {
 public:
  // On the current stream of the tensor's device. `name` is in static storage.
  TorchCall(std::string_view name, const Tensor& like);
  TorchCall(const TorchCall&) = delete;
  TorchCall& operator=(const TorchCall&) = delete;
  ~TorchCall() override;

  Stream& stream() const { return *stream_; }
  bool on_host() const { return stream_->as_host() != nullptr; }

  Arg describe(std::string_view argument, const Tensor& tensor);
  Size size_of(const c10::SymInt& value);
  Size stride(const Arg& tensor, int64_t axis) { return size_of(tensor->sym_stride(axis)); }
  c10::SymInt sym(Size size) const;
  c10::SymDimVector sym(const Shape& shape) const;

  // For kernels: contiguous, and kept until they are done. An absent tensor stays so.
  ops::Tensor dense(const Arg& tensor);
  ops::Tensor dense(std::string_view name, const Tensor& tensor) {
    return dense(describe(name, tensor));
  }
  // Likewise, but it stays where it is if its last `dense_axes` axes are contiguous.
  ops::Strided strided(const Arg& tensor, int64_t dense_axes);
  // Only its address, for a caller that knows its strides. Null if it is undefined.
  void* address_of(const Tensor& tensor) { return hold(tensor, 0); }

  void output(ops::Tensor& tensor, DType dtype, const Shape& shape) override;
  // What output() made for this very object; undefined if it was not declared.
  Tensor made(const ops::Tensor& output) const;

  // The values of an integer tensor. Waits for the stream.
  std::vector<int64_t> read(const Tensor& tensor) const;

 protected:
  // A null stream stands for tensors without data.
  TorchCall(std::string_view name, Stream* stream, bool traces);

  Tensor allocate(DType dtype, const Shape& shape) const;
  static bool is_dense_within(const Tensor& tensor, int64_t axes);

 private:
  struct Held {
    Tensor tensor;
    const ops::Tensor* output;  // Null for inputs and scratch memory.
  };

  Shape shape_of(const Tensor& tensor);
  void* hold(const Tensor& tensor, int64_t dense_axes);
  void* scratch_bytes(int64_t bytes) override;

  Stream* stream_;
  c10::SmallVector<Held, 8> held_;
  std::optional<TracedSizes> symbols_;
};

}  // namespace anynpu::backend
