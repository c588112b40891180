// PyTorch's quantized tensors, as far as Ascend has them: they are made, viewed, moved and read.
// Each operator works on the integers, as an ordinary tensor over the same storage.

#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/q_per_channel_axis_native.h>
#include <ATen/ops/q_per_channel_scales_native.h>
#include <ATen/ops/q_per_channel_zero_points_native.h>
#include <ATen/ops/q_scale_native.h>
#include <ATen/ops/q_zero_point_native.h>
#include <ATen/ops/qscheme_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/quantized/QTensorImpl.h>
#include <torch/library.h>

#include <cstdint>
#include <utility>

#include "runtime/error.h"
#include "torch/forward/results.h"

namespace anynpu::backend::qtensor {
namespace {

using at::Tensor;

template <class Impl, class... Extra>
Tensor retyped(const Tensor& tensor, c10::ScalarType dtype, Extra... extra) {
  Tensor made = at::detail::make_tensor<Impl>(
      c10::Storage(tensor.storage()),
      c10::DispatchKeySet(c10::computeDispatchKey(dtype, c10::kStrided, tensor.device())),
      c10::scalarTypeToTypeMeta(dtype), std::move(extra)...);
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return made;
}

Tensor integers_of(const Tensor& self) {
  return retyped<c10::TensorImpl>(self, c10::toUnderlying(self.scalar_type()));
}

Tensor with_quantizer(const Tensor& integers, const at::QuantizerPtr& quantizer) {
  return retyped<at::QTensorImpl>(integers, quantizer->scalar_type(), quantizer);
}

Tensor as_dtype(const Tensor& tensor, c10::ScalarType dtype) {
  return tensor.to(tensor.options().dtype(dtype));
}

// Ascend keeps these scales in float32.
at::QuantizerPtr by_channel(const Tensor& scales, const Tensor& zero_points, int64_t axis,
                            c10::ScalarType dtype) {
  if (scales.is_cpu())
    return at::make_per_channel_affine_quantizer(scales, zero_points, axis, dtype);
  return c10::make_intrusive<at::PerChannelAffineQuantizer>(dtype, as_dtype(scales, at::kFloat),
                                                            as_dtype(zero_points, at::kLong), axis);
}

std::pair<int64_t, int64_t> range_of(std::string_view op, c10::ScalarType dtype) {
  if (dtype == at::kQInt8) return {INT8_MIN, INT8_MAX};
  if (dtype == at::kQUInt8) return {0, UINT8_MAX};
  if (dtype == at::kQInt32) return {INT32_MIN, INT32_MAX};
  fail(ErrorCode::kType, op, ": dtype must be qint8, quint8 or qint32, got ", dtype);
}

// The values to compute with, in a dtype that holds every integer of the result.
Tensor values_for(std::string_view op, const Tensor& self, c10::ScalarType dtype) {
  if (self.scalar_type() != at::kFloat) {
    fail(ErrorCode::kType, op, ": Quantize only works on Float Tensor, got ", self.scalar_type());
  }
  return dtype == at::kQInt32 ? as_dtype(self, at::kDouble) : self;
}

Tensor along(int64_t axis, const Tensor& values, const Tensor& self) {
  at::DimVector shape(self.dim() - axis, 1);
  shape[0] = values.numel();
  return values.reshape(shape);
}

Tensor quantize_per_tensor(const Tensor& self, double scale, int64_t zero_point,
                           c10::ScalarType dtype) {
  constexpr std::string_view kOp = "quantize_per_tensor";
  const auto [least, most] = range_of(kOp, dtype);
  if (zero_point < least || zero_point > most) {
    fail(ErrorCode::kValue, kOp, ": zero_point must be in [", least, ", ", most, "], got ",
         zero_point);
  }
  const OwnSteps steps;
  const Tensor levels =
      values_for(kOp, self, dtype).div(scale).round_().add_(zero_point).clamp_(least, most);
  return with_quantizer(as_dtype(levels, c10::toUnderlying(dtype)).contiguous(),
                        at::make_per_tensor_affine_quantizer(scale, zero_point, dtype));
}

Tensor quantize_per_channel(const Tensor& self, const Tensor& scales, const Tensor& zero_points,
                            int64_t axis, c10::ScalarType dtype) {
  constexpr std::string_view kOp = "quantize_per_channel";
  const auto [least, most] = range_of(kOp, dtype);
  if (axis < 0 || axis >= self.dim()) {
    fail(ErrorCode::kValue, kOp, ": axis must be in [0, ", self.dim(), "), got ", axis);
  }
  for (const Tensor& one : {scales, zero_points}) {
    if (one.dim() != 1 || one.size(0) != self.size(axis) || one.device() != self.device()) {
      fail(ErrorCode::kValue, kOp, ": scales and zero_points must have the shape [",
           self.size(axis), "] and be on ", self.device(), ", got ", one.sizes(), " on ",
           one.device());
    }
  }
  if (!scales.is_floating_point() || !c10::isIntegralType(zero_points.scalar_type(), false)) {
    fail(ErrorCode::kType, kOp, ": scales must be floating point and zero_points integers, got ",
         scales.scalar_type(), " and ", zero_points.scalar_type());
  }
  const OwnSteps steps;
  const Tensor levels = values_for(kOp, self, dtype)
                            .div(along(axis, as_dtype(scales, at::kFloat), self))
                            .round_()
                            .add_(along(axis, zero_points, self))
                            .clamp_(least, most);
  return with_quantizer(as_dtype(levels, c10::toUnderlying(dtype)).contiguous(),
                        by_channel(scales, zero_points, axis, dtype));
}

Tensor dequantize(const Tensor& self) {
  const OwnSteps steps;
  const bool is_wide = self.scalar_type() == at::kQInt32;
  const Tensor values = as_dtype(integers_of(self), is_wide ? at::kDouble : at::kFloat);
  if (self.qscheme() == at::kPerTensorAffine) {
    values.sub_(self.q_zero_point()).mul_(self.q_scale());
  } else {
    const int64_t axis = self.q_per_channel_axis();
    values.sub_(along(axis, self.q_per_channel_zero_points(), self))
        .mul_(along(axis, self.q_per_channel_scales(), self));
  }
  return as_dtype(values, at::kFloat).contiguous();
}

Tensor int_repr(const Tensor& self) {
  return integers_of(self).clone(c10::MemoryFormat::Contiguous);
}

Tensor cloned(const Tensor& self, std::optional<c10::MemoryFormat> format) {
  return with_quantizer(integers_of(self).clone(format), self.quantizer());
}

Tensor flip(const Tensor& self, c10::IntArrayRef dims) {
  if (self.qscheme() != at::kPerTensorAffine) {
    fail(ErrorCode::kParam, "flip: the tensor must be quantized per tensor, got ",
         c10::toString(self.qscheme()));
  }
  return with_quantizer(integers_of(self).flip(dims), self.quantizer());
}

// Either side may be the CPU.
Tensor to_copy(const Tensor& self, std::optional<c10::ScalarType> dtype,
               std::optional<c10::Layout> layout, std::optional<c10::Device> device,
               std::optional<bool> /*pin_memory*/, bool non_blocking,
               std::optional<c10::MemoryFormat> format) {
  if (!self.is_quantized() || dtype.value_or(self.scalar_type()) != self.scalar_type()) {
    fail(ErrorCode::kType, "to: cannot cast ", self.scalar_type(), " to ",
         dtype.value_or(self.scalar_type()), ". Use quantize_per_tensor() or dequantize()");
  }
  const Tensor integers = integers_of(self);
  const Tensor moved =
      integers.to(integers.options().layout(layout).device(device.value_or(self.device())),
                  non_blocking, /*copy=*/true, format);
  if (self.qscheme() == at::kPerTensorAffine) return with_quantizer(moved, self.quantizer());
  if (self.qscheme() != at::kPerChannelAffine) {
    fail(ErrorCode::kNotSupported, "to: the npu device lacks the scheme ",
         c10::toString(self.qscheme()));
  }
  const OwnSteps steps;
  return with_quantizer(moved, by_channel(self.q_per_channel_scales().to(moved.device()),
                                          self.q_per_channel_zero_points().to(moved.device()),
                                          self.q_per_channel_axis(), self.scalar_type()));
}

Tensor empty_affine(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                    std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                    std::optional<bool> /*pin_memory*/, double scale, int64_t zero_point,
                    std::optional<c10::MemoryFormat> format) {
  const c10::ScalarType type = c10::dtype_or_default(dtype);
  range_of("_empty_affine_quantized", type);
  return with_quantizer(at::empty(sizes, at::dtype(c10::toUnderlying(type)).device(device), format),
                        at::make_per_tensor_affine_quantizer(scale, zero_point, type));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("quantize_per_tensor", &quantize_per_tensor);
  m.impl("quantize_per_channel", &quantize_per_channel);
}

TORCH_LIBRARY_IMPL(aten, QuantizedPrivateUse1, m) {
  m.impl("_empty_affine_quantized", &empty_affine);
  m.impl("_to_copy", &to_copy);
  m.impl("clone", &cloned);
  m.impl("dequantize.self", &dequantize);
  m.impl("flip", &flip);
  m.impl("int_repr", &int_repr);

  m.impl("as_strided", &at::native::as_strided_qtensorimpl);
  m.impl("view", &at::native::view);
  m.impl("q_per_channel_axis", &at::native::q_per_channel_axis);
  m.impl("q_per_channel_scales", &at::native::q_per_channel_scales);
  m.impl("q_per_channel_zero_points", &at::native::q_per_channel_zero_points);
  m.impl("q_scale", &at::native::q_scale_quant);
  m.impl("q_zero_point", &at::native::q_zero_point_quant);
  m.impl("qscheme", &at::native::qscheme_quant);
}

}  // namespace anynpu::backend::qtensor
