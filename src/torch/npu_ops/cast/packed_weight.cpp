// Bringing a quantised weight into the format in which the 950 multiplies it.

#include "torch/device/formats.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::cast {
namespace {

constexpr int64_t kFormatNzOf16 = 50;  // FRACTAL_NZ_C0_16.

// A copy that is transposed too, at the axis of K and the next.
Tensor transposed_copy(Op& op, In tensor, int64_t axis) {
  op.check(op.stride(tensor, axis + 1) == op.stride(tensor, axis) * tensor.shape[axis], "Input ",
           tensor.name, " tensor should be transposed, got shape ", tensor.shape, " and strides ",
           tensor->sym_strides());
  return tensor->transpose(axis, axis + 1).clone(c10::MemoryFormat::Contiguous);
}

void preprocess_weight(Op& op, In weight, In scale, int64_t x_dtype, int64_t weight_dtype,
                       int64_t scale_dtype, In offset, In bias, MaybeInt x_scale_dtype,
                       int64_t group_size, Out new_weight, Out new_scale, Out new_offset,
                       Out new_bias) {
  op.check_dtype_named("x_dtype", x_dtype, kUndefined, {kFloat8E4M3});
  op.check_dtype_named("weight_dtype", weight_dtype, kUndefined, {kFloat4E2M1});
  op.check_dtype_named("weight_scale_dtype", scale_dtype, kUndefined, {kFloat8E8M0});
  op.check(x_scale_dtype.has_value(), "x_scale_dtype must be float8_e8m0fnu, got None");
  op.check_dtype_named("x_scale_dtype", x_scale_dtype, kUndefined, {kFloat8E8M0});
  op.check(group_size == 0 || group_size == 32, "k_group_size must be 0 or 32, got ", group_size);
  op.check_tensor(weight, {kUInt8, kInt8});
  op.check_rank(weight, 2, 3);
  op.check_tensor(scale, {kUInt8, kInt8, kFloat8E8M0});
  op.check_rank(scale, weight.rank() + 1);

  const int64_t axis = weight.rank() - 2;
  const Tensor stored = transposed_copy(op, weight, axis);
  set_format(stored, kFormatNzOf16, stored.sizes());
  new_weight = stored.mT();
  new_scale = transposed_copy(op, scale, axis).transpose(axis, axis + 1);
  if (offset.present()) new_offset = offset->clone(c10::MemoryFormat::Contiguous);
  if (bias.present()) new_bias = bias->clone(c10::MemoryFormat::Contiguous);
}

}  // namespace

const Operator kPreprocessWeight({
    .schema = "npu_weight_quant_preprocess(Tensor weight, Tensor weight_scale, int x_dtype, int "
              "weight_dtype, int weight_scale_dtype, Tensor? weight_offset=None, Tensor? "
              "bias=None, int? x_scale_dtype=None, int? k_group_size=0) -> (Tensor, Tensor, "
              "Tensor, Tensor)",
    .summary =
        "Copies of a transposed float4 weight, in the format FRACTAL_NZ_C0_16, and of its MX "
        "scales, offset and bias, for products with float8.",
    .examples = "int8(n, 32).t(), int8(n, 1, 2).transpose(0, 1), 292, 296, 293, x_scale_dtype=293",
    .body = preprocess_weight,
    .form = Form::kLabel,
    .chips = k950,
    .format_form = "untraced",
});

}  // namespace anynpu::backend::cast
