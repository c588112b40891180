// A quantised convolution, as a product of the input's windows and the weight.

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/coded.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::convolution {
namespace {

// How the windows lie along the height or the width.
struct WindowAxis {
  WindowAxis(Op& op, size_t axis, In input, In weight)
      : stride(option(op, "strides", axis, 1, 63)),
        pad(option(op, "pads", axis, 0, 255)),
        dilation(option(op, "dilations", axis, 1, 255)),
        reach((dilation * (weight.shape.sizes()[2 + axis] - 1)) + 1) {
    const Size padded = input.shape.sizes()[2 + axis] + (2 * pad);
    op.check(padded >= reach, "the dilated weight must fit into the padded input, got ", weight,
             " and ", input);
    count = ((padded - reach) / stride) + 1;
  }

  static int64_t option(Op& op, std::string_view argument, size_t axis, int64_t least,
                        int64_t listed) {
    const Ints values = op.integers(argument);
    op.check(values.size() == 2, argument, " must have 2 elements, got ", values.size());
    op.check_between(argument, values[axis], least, UINT16_MAX);
    limit_form(op, kBefore950, values[axis] <= listed, argument, " should be at most ", listed,
               ", got ", values[axis]);
    return values[axis];
  }

  // Adds a last axis of the values in a window.
  Tensor unfold(const Tensor& padded, int64_t axis) const {
    return padded.unfold(axis, reach, stride).slice(-1, 0, std::nullopt, dilation);
  }

  int64_t stride, pad, dilation;
  Size reach, count;
};

void quant_conv2d(Op& op, Out y) {
  const Arguments& given = op.arguments();
  const Arg input = op.tensor("input"), weight = op.tensor("weight");
  const Arg scale = op.tensor("scale"), bias = op.tensor("bias");
  const DType codes = matmul::check_real_dtype(op, input, "input_dtype");
  op.check_dtype("input", codes, {kInt8, kFloat8E4M3, kHiFloat8});
  op.check_dtype("weight", matmul::check_real_dtype(op, weight, "weight_dtype"), {codes});
  limit_narrow_float(op, "input", codes);
  op.check_rank(input, 4);
  op.check_rank(weight, 4);
  const int64_t groups = given["groups"].toInt(), filler = given["offset_x"].toInt();
  const Size outputs = weight.shape[0];
  op.check(groups > 0 && !weight.shape.empty() && !input.shape.from(1).empty() &&
               outputs % groups == 0 && weight.shape[1] * groups == input.shape[1],
           "weight must not be empty, and must split its outputs and the channels of input into ",
           groups, " groups, got ", weight, " and ", input);
  limit_form(op, kBefore950, groups == 1, "groups should be 1, got ", groups);
  op.check_between("offset_x", filler, -128, 127);
  op.unsupported("offset_x", filler != 0 && codes != kInt8, "with narrow floats");
  op.check_tensor(scale, {kFloat32, kInt64}, {{outputs}});
  op.check_optional(bias, {codes == kInt8 ? kInt32 : kFloat32}, {{outputs}});
  const MaybeInt wanted = given["output_dtype"].toOptional<int64_t>();
  op.check(wanted.has_value(), "output_dtype can not be None");
  const DType dtype = op.check_dtype_named("output_dtype", wanted, kFloat16,
                                           {kFloat16, kBFloat16, kFloat32, kHiFloat8});
  if (dtype != kFloat16) op.check_chip(k950);
  op.check_choice("round_mode", given["round_mode"].toStringView(), {"rint", "round"});
  const WindowAxis down(op, 0, input, weight), along(op, 1, input, weight);
  declare_codes(op, y, {input.shape[0], outputs, down.count, along.count}, dtype);
  if (op.traces() || y.shape.empty()) return;

  const bool integers = codes == kInt8;
  const Tensor padded = at::constant_pad_nd(integers ? *input : decode(op, *input, codes),
                                            {along.pad, along.pad, down.pad, down.pad}, filler);
  const Tensor windows = along.unfold(down.unfold(padded, 2), 3).permute({0, 2, 3, 1, 4, 5});
  const Tensor filters = (integers ? *weight : decode(op, *weight, codes)).flatten(1);
  const Tensors inputs = windows.chunk(groups, 3), weights = filters.chunk(groups);
  Tensors parts;
  for (int64_t i = 0; i < groups; ++i) {
    parts.push_back(
        matmul::Layer{weights[i].t()}.apply(inputs[i].flatten(3), integers ? kInt32 : kFloat32));
  }
  const Tensor sums = at::cat(parts, 3);
  if (bias.present()) sums.add_(*bias);
  y = convert_to_codes(op, sums.mul(read_scale(*scale).scale).permute({0, 3, 1, 2}), dtype);
}

}  // namespace

const Operator kQuantConv2d({
    .schema =
        "npu_quant_conv2d(Tensor input, Tensor weight, Tensor scale, int[2] strides=1, int[2] "
        "pads=0, int[2] dilations=1, int groups=1, int offset_x=0, str round_mode='rint', "
        "int? output_dtype=None, Tensor? bias=None, Tensor? offset=None, int? "
        "input_dtype=None, int? weight_dtype=None) -> Tensor",
    .summary = "`(conv2d(input, weight) + bias) * scale` of int8, summed exactly, or of float8 or "
               "HiFloat8. The padding holds `offset_x`.",
    .examples = "int8(n, 2, 4, 4), int8(3, 2, 2, 2), full(3) / 9, [1, 2], [1, 0], "
                "output_dtype=torch.float16",
    .body = quant_conv2d,
    .unsupported = "offset",
});

}  // namespace anynpu::backend::convolution
