#include "torch/npu_ops/core/torch_call.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>

#include "torch/aten/factories.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/operator_rules.h"
#include "torch/forward/twins.h"
#include "torch/measure/timeline.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend {

TorchCall::TorchCall(std::string_view name, const Tensor& like)
    : TorchCall(name, &current_stream(like.device().index()), /*traces=*/false) {}

TorchCall::TorchCall(std::string_view name, Stream* stream, bool traces)
    : Call(name, stream, traces), stream_(stream) {
  if (stream_ == nullptr) return;
  trace::notify(&trace::Observer::operator_started, name);
  open_span(*stream_, this);
  enter_own_operator();
}

// Kernels hold bare pointers, so the queue must hold the memory.
TorchCall::~TorchCall() {
  if (stream_ == nullptr) return;
  leave_own_operator();
  trace::notify(&trace::Observer::operator_finished, name());
  close_span(this);
  if (!on_host() || stream_->query()) return;
  for (const Held& held : held_) retain_for_stream(twin_of(held.tensor.storage()), *stream_);
}

Size TorchCall::size_of(const c10::SymInt& value) {
  if (const std::optional<int64_t> known = value.maybe_as_int()) return *known;
  if (!symbols_) symbols_.emplace();
  return symbols_->size_of(value);
}

c10::SymInt TorchCall::sym(Size size) const {
  return symbols_ ? symbols_->value_of(size) : c10::SymInt(int64_t{size});
}

c10::SymDimVector TorchCall::sym(const Shape& shape) const {
  c10::SymDimVector sizes;
  for (const Size size : shape.sizes()) sizes.push_back(sym(size));
  return sizes;
}

Shape TorchCall::shape_of(const Tensor& tensor) {
  const c10::SymIntArrayRef all = tensor.sym_sizes();
  if (const auto known = c10::asIntArrayRefSlowOpt(all))
    return Shape(std::span(known->data(), known->size()));
  std::vector<Size> sizes;
  for (const c10::SymInt& size : all) sizes.push_back(size_of(size));
  return Shape(Sizes(sizes));
}

Arg TorchCall::describe(std::string_view argument, const Tensor& tensor) {
  if (!tensor.defined()) return {{.name = argument}};
  const DType dtype = to_dtype(tensor.scalar_type());
  if (dtype == kUndefined) {
    fail(ErrorCode::kType, argument, " cannot be a ", tensor.dtype(), " tensor");
  }
  return {{nullptr, dtype, shape_of(tensor), argument}, tensor};
}

bool TorchCall::is_dense_within(const Tensor& tensor, int64_t axes) {
  if (tensor.is_contiguous()) return true;
  int64_t stride = 1;
  for (int64_t axis = tensor.dim() - 1; axis >= 0 && axis >= tensor.dim() - axes; --axis) {
    if (tensor.size(axis) != 1 && tensor.stride(axis) != stride) return false;
    stride *= tensor.size(axis);
  }
  return true;
}

void* TorchCall::hold(const Tensor& tensor, int64_t dense_axes) {
  if (!tensor.defined() || traces()) return nullptr;
  check_readable(name(), tensor);
  held_.push_back({.tensor = is_dense_within(tensor, dense_axes) ? tensor : tensor.contiguous()});
  if (trace::active()) trace_use(name(), *stream_, held_.back().tensor, /*writes=*/false);
  return const_cast<void*>(held_.back().tensor.const_data_ptr());
}

ops::Tensor TorchCall::dense(const Arg& tensor) {
  return {hold(*tensor, Shape::kMaxRank), tensor.dtype, tensor.shape, tensor.name};
}

ops::Strided TorchCall::strided(const Arg& tensor, int64_t dense_axes) {
  ops::Strided result;
  result.tensor = {hold(*tensor, dense_axes), tensor.dtype, tensor.shape, tensor.name};
  if (tensor.present() && !traces()) {
    std::ranges::copy(held_.back().tensor.strides(), result.strides.begin());
  }
  return result;
}

Tensor TorchCall::allocate(DType dtype, const Shape& shape) const {
  if (!traces()) return empty_on(stream_->device(), plain(shape), to_scalar_type(dtype));
  return Tensor(at::detail::empty_symint_meta(sym(shape), to_scalar_type(dtype), std::nullopt,
                                              c10::kMeta, std::nullopt, std::nullopt));
}

void TorchCall::output(ops::Tensor& tensor, DType dtype, const Shape& shape) {
  held_.push_back({.tensor = allocate(dtype, shape), .output = &tensor});
  tensor.dtype = dtype;
  tensor.shape = shape;
  if (traces()) return;
  if (trace::active()) trace_use(name(), *stream_, held_.back().tensor, /*writes=*/true);
  tensor.data = held_.back().tensor.mutable_data_ptr();
}

// The latest, since a local object's address may have served before.
Tensor TorchCall::made(const ops::Tensor& output) const {
  for (size_t i = held_.size(); output.present() && i-- > 0;) {
    if (held_[i].output == &output) return held_[i].tensor;
  }
  return {};
}

void* TorchCall::scratch_bytes(int64_t bytes) {
  held_.push_back({.tensor = empty_on(stream_->device(), {bytes}, at::kByte)});
  return held_.back().tensor.mutable_data_ptr();
}

// Ascend would not wait here, so where memory can be read in place the sync debug mode is not told.
std::vector<int64_t> TorchCall::read(const Tensor& tensor) const {
  Tensor values = tensor.to(at::kLong, false, /*copy=*/true, c10::MemoryFormat::Contiguous);
  if (on_host()) {
    stream_->synchronize();
  } else {
    const trace::Unseen unseen;
    values = values.cpu();
  }
  const int64_t* first = values.const_data_ptr<int64_t>();
  return {first, first + values.numel()};
}

}  // namespace anynpu::backend
