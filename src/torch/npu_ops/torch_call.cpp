#include "torch/npu_ops/torch_call.h"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "torch/aten/factories.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/operator_rules.h"
#include "torch/forward/twins.h"
#include "torch/measure/timeline.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend {
namespace {

using ops::DType;

constexpr auto kDTypes = std::to_array<std::pair<c10::ScalarType, DType>>({
    {at::kBFloat16, DType::kBFloat16},
    {at::kFloat, DType::kFloat32},
    {at::kInt, DType::kInt32},
    {at::kHalf, DType::kFloat16},
    {at::kLong, DType::kInt64},
    {at::kChar, DType::kInt8},
    {at::kBool, DType::kBool},
    {at::kByte, DType::kUInt8},
    {at::kShort, DType::kInt16},
    {at::kUInt16, DType::kUInt16},
    {at::kUInt32, DType::kUInt32},
    {at::kUInt64, DType::kUInt64},
    {at::kDouble, DType::kFloat64},
    {at::kComplexHalf, DType::kComplex32},
    {at::kComplexFloat, DType::kComplex64},
    {at::kComplexDouble, DType::kComplex128},
    {at::kFloat8_e5m2, DType::kFloat8E5M2},
    {at::kFloat8_e4m3fn, DType::kFloat8E4M3},
});

}  // namespace

int npu_device_of(std::string_view op, std::string_view argument, const at::Tensor& tensor) {
  if (!tensor.defined()) {
    throw Error(ErrorDomain::kOps, ErrorCode::kPointer,
                concat(op, ": ", argument, " must be a tensor, got None"));
  }
  if (!tensor.is_privateuseone()) {
    throw Error(ErrorDomain::kOps, ErrorCode::kParam,
                concat(op, ": ", argument, " must be on the npu device, got a tensor on ",
                       tensor.device(), ". Move it with .npu()"));
  }
  return tensor.device().index();
}

DType to_dtype(c10::ScalarType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (theirs == dtype) return ours;
  }
  return DType::kUndefined;
}

c10::ScalarType to_scalar_type(DType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (ours == dtype) return theirs;
  }
  fail(ErrorCode::kType, "PyTorch has no ", dtype);
}

bool is_dense_within(const at::Tensor& tensor, int64_t axes) {
  if (tensor.is_contiguous()) return true;
  int64_t stride = 1;
  for (int64_t axis = tensor.dim() - 1; axis >= 0 && axis >= tensor.dim() - axes; --axis) {
    if (tensor.size(axis) != 1 && tensor.stride(axis) != stride) return false;
    stride *= tensor.size(axis);
  }
  return true;
}

TorchCall::TorchCall(std::string_view name, std::string_view argument, const at::Tensor& tensor)
    : TorchCall(name, current_stream(npu_device_of(name, argument, tensor))) {
  enter_own_operator();
  static const bool lacks_bfloat16 = applies(rules::kBFloat16);
  if (lacks_bfloat16) check_operator_rules(name, dtype_bit(tensor.scalar_type()));
  trace::notify(&trace::Observer::operator_started, name);
  open_span(stream_, this);
}

// Kernels hold bare pointers, so the queue must hold the memory.
TorchCall::~TorchCall() {
  leave_own_operator();
  trace::notify(&trace::Observer::operator_finished, name());
  close_span(this);
  if (stream_.as_host() == nullptr || stream_.query()) return;
  for (const Held& held : held_) retain_for_stream(twin_of(held.tensor.storage()), stream_);
}

void TorchCall::check_device(std::string_view argument, const at::Tensor& tensor) const {
  if (npu_device_of(name(), argument, tensor) != stream_.device()) {
    fail(ErrorCode::kParam, "Expected all tensors to be on the same device, but ", argument,
         " is on ", tensor.device(), " and others are on ", npu(stream_.device()));
  }
}

ops::Tensor TorchCall::hold(std::string_view argument, const at::Tensor& tensor,
                            int64_t dense_axes) {
  if (!tensor.defined()) return {};
  check_device(argument, tensor);
  const DType dtype = to_dtype(tensor.scalar_type());
  if (dtype == DType::kUndefined || tensor.layout() != c10::kStrided) {
    fail(ErrorCode::kType, argument, " cannot be a ", tensor.layout(), ' ', tensor.dtype(),
         " tensor");
  }
  check_readable(name(), tensor);
  held_.push_back({.tensor = is_dense_within(tensor, dense_axes) ? tensor : tensor.contiguous()});
  const at::Tensor& dense = held_.back().tensor;
  if (trace::active()) trace_use(name(), stream_, dense, /*writes=*/false);
  return {.data = const_cast<void*>(dense.const_data_ptr()),
          .dtype = dtype,
          .shape = ops::Shape(std::span(dense.sizes().data(), dense.sizes().size()))};
}

ops::Strided TorchCall::strided(std::string_view argument, const at::Tensor& tensor,
                                int64_t dense_axes) {
  ops::Strided result(hold(argument, tensor, dense_axes));
  if (tensor.defined()) std::ranges::copy(held_.back().tensor.strides(), result.strides.begin());
  return result;
}

ops::Tensor TorchCall::input(std::string_view argument, const at::Tensor& tensor) {
  return hold(argument, tensor, ops::Shape::kMaxRank);
}

ops::Tensor TorchCall::input(std::string_view argument, const MaybeTensor& tensor) {
  return tensor.has_value() ? input(argument, *tensor) : ops::Tensor();
}

at::Tensor TorchCall::result(const ops::Tensor& output) const {
  for (const Held& held : held_) {
    if (held.output == &output) return held.tensor;
  }
  return {};
}

void TorchCall::output(std::string_view /*argument*/, ops::Tensor& tensor, DType dtype,
                       const ops::Shape& shape) {
  const c10::IntArrayRef sizes(shape.sizes().data(), shape.sizes().size());
  held_.push_back(
      {.tensor = empty_on(stream_.device(), sizes, to_scalar_type(dtype)), .output = &tensor});
  if (trace::active()) trace_use(name(), stream_, held_.back().tensor, /*writes=*/true);
  tensor = {.data = held_.back().tensor.mutable_data_ptr(), .dtype = dtype, .shape = shape};
}

void* TorchCall::scratch_bytes(int64_t bytes) {
  held_.push_back({.tensor = empty_on(stream_.device(), {bytes}, at::kByte)});
  return held_.back().tensor.mutable_data_ptr();
}

}  // namespace anynpu::backend
