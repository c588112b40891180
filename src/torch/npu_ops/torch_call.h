#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <string_view>

#include "ops/core/call.h"
#include "ops/core/strided.h"
#include "torch/maybe_tensor.h"

namespace anynpu::backend {

// The index of the tensor's npu device. Throws, naming the operator and the argument, if it is
// undefined or on another kind of device.
int npu_device_of(std::string_view op, std::string_view argument, const at::Tensor& tensor);

// DType::kUndefined for a dtype that Ascend does not have.
ops::DType to_dtype(c10::ScalarType dtype);
c10::ScalarType to_scalar_type(ops::DType dtype);

// Whether the tensor's last `axes` axes are contiguous.
bool is_dense_within(const at::Tensor& tensor, int64_t axes);

// Runs one of our operators on PyTorch's tensors, on the current stream of their device:
//
//   TorchCall call("npu_swiglu", "self", self);
//   ops::Tensor out;
//   ops::swiglu(call, call.input("self", self), dim, out);
//   return call.result(out);
class TorchCall : public ops::Call {
 public:
  // The call runs on the device of `tensor`. `name` must be in static storage.
  TorchCall(std::string_view name, std::string_view argument, const at::Tensor& tensor);
  TorchCall(const TorchCall&) = delete;
  TorchCall& operator=(const TorchCall&) = delete;
  ~TorchCall() override;

  bool on_host() const { return stream_.as_host() != nullptr; }

  // Checks the device, and makes the tensor contiguous. An undefined one is absent.
  ops::Tensor input(std::string_view argument, const at::Tensor& tensor);
  ops::Tensor input(std::string_view argument, const MaybeTensor& tensor);
  // Likewise, but leaves the tensor where it is if its last `dense_axes` axes are contiguous.
  ops::Strided strided(std::string_view argument, const at::Tensor& tensor, int64_t dense_axes);

  // What output() made for this very object; undefined if the operator did not declare it.
  at::Tensor result(const ops::Tensor& output) const;

  void output(std::string_view argument, ops::Tensor& tensor, ops::DType dtype,
              const ops::Shape& shape) override;

 protected:
  Stream& stream() const { return stream_; }
  void check_device(std::string_view argument, const at::Tensor& tensor) const;

 private:
  struct Held {
    at::Tensor tensor;
    const ops::Tensor* output;  // Null for inputs and scratch memory.
  };

  TorchCall(std::string_view name, Stream& stream) : Call(name, &stream), stream_(stream) {}

  ops::Tensor hold(std::string_view argument, const at::Tensor& tensor, int64_t dense_axes);
  void* scratch_bytes(int64_t bytes) override;

  Stream& stream_;
  c10::SmallVector<Held, 8> held_;
};

}  // namespace anynpu::backend
