// PyTorch's convolutions and their gradients, under Ascend's names.

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include <algorithm>

#include "torch/npu_ops/core/out_form.h"

namespace anynpu::backend::convolution {
namespace {

// One value for each axis of the image.
std::vector<int64_t> check_per_axis(Op& op, std::string_view argument, int axes, int64_t least) {
  const Ints values = op.integers(argument);
  op.check(std::ssize(values) >= axes, argument, " must have ", axes, " elements, got ",
           values.size());
  for (const int64_t value : values) op.check_between(argument, value, least, INT32_MAX / 4);
  const bool all_equal = std::ranges::count(values, values[0]) == std::ssize(values);
  op.no_effect(argument, std::ssize(values) > axes && !all_equal,
               "beyond an element for each axis of the image");
  return {values.begin(), values.begin() + axes};
}

// The checked arguments. An operator's name says how many axes its images have, unless they may
// have two or three, and whether it is transposed.
struct PlainConvolution {
  explicit PlainConvolution(Op& op)
      : input(op.tensor("input")),
        weight(op.tensor("weight")),
        groups(op.arguments()["groups"].toInt()),
        transposed(named(op, "transpose")) {
    op.check_tensor(input, kFloats);
    op.check_tensor(weight, {input.dtype});
    op.check_rank(input, named(op, "3d") ? 5 : 4, named(op, "2d") ? 4 : 5);
    op.check_rank(weight, input.rank());
    op.check(groups > 0 && !weight.shape.empty() && weight.shape[0] % groups == 0 &&
                 (transposed ? weight.shape[0] : weight.shape[1] * groups) == input.shape[1],
             "weight must not be empty, and must split its outputs and the channels of input into ",
             groups, " groups, got ", weight, " and ", input);
    const int axes = input.rank() - 2;
    stride = check_per_axis(op, "stride", axes, 1);
    padding = check_per_axis(op, "padding", axes, 0);
    dilation = check_per_axis(op, "dilation", axes, 1);
    extra = transposed ? check_per_axis(op, "output_padding", axes, 0) : std::vector<int64_t>(axes);
    result = {input.shape[0], transposed ? weight.shape[1] * groups : weight.shape[0]};
    for (int axis = 0; axis < axes; ++axis) result = result + Shape{size_of_result(op, axis)};
  }

  static bool named(const Op& op, std::string_view part) {
    return op.name().find(part) != std::string_view::npos;
  }

  Size size_of_result(const Op& op, int axis) const {
    const Size size = input.shape[2 + axis], reach = dilation[axis] * (weight.shape[2 + axis] - 1);
    if (!transposed) {
      op.check(size > 0 && size + 2 * padding[axis] > reach,
               "the dilated weight must fit into the padded input, got ", weight, " and ", input);
      return (size + 2 * padding[axis] - reach - 1) / stride[axis] + 1;
    }
    op.check_between("output_padding", extra[axis], 0, std::max(stride[axis], dilation[axis]) - 1);
    const Size left = (size - 1) * stride[axis] + reach + extra[axis] + 1 - 2 * padding[axis];
    op.check(size > 0 && left > 0, "padding must leave a result, got ", padding[axis], " for ",
             weight, " and ", input);
    return left;
  }

  Arg input;
  Arg weight;
  int64_t groups;
  bool transposed;
  std::vector<int64_t> stride, padding, dilation, extra;
  Shape result;
};

void plain_convolution(Op& op, Out y) {
  const PlainConvolution c(op);
  const Arg bias = op.tensor("bias");
  op.check_optional(bias, {c.input.dtype}, {{c.result[1]}});
  y = at::convolution(*c.input, *c.weight, *bias, c.stride, c.padding, c.dilation, c.transposed,
                      c.extra, c.groups)
          .contiguous();
}

void plain_convolution_grad(Op& op, Out dx, Out dweight, Out dbias) {
  const PlainConvolution c(op);
  const Arguments& given = op.arguments();
  const Arg grad = op.tensor(given.given("grad") ? "grad" : "grad_output");
  op.check_tensor(grad, {c.input.dtype}, {c.result});
  const c10::List<bool> mask = given.at(c.transposed ? 8 : 7).toBoolList();
  op.check(mask.size() == 3, "the mask must have 3 elements, got ", mask.size());
  const DType sums = PlainConvolution::named(op, "convolution") ? c.weight.dtype : kFloat32;
  if (mask[0]) Op::result(dx, c.input.dtype, c.input.shape);
  if (mask[1]) Op::result(dweight, sums, c.weight.shape);
  if (mask[2]) Op::result(dbias, grad.dtype, {c.result[1]});
  if (op.traces()) return;
  const c10::ScalarType dtype = to_scalar_type(sums);
  const auto [of_input, of_weight, of_bias] = at::convolution_backward(
      grad->to(dtype), c.input->to(dtype), c.weight->to(dtype), plain(Shape{c.result[1]}), c.stride,
      c.padding, c.dilation, c.transposed, c.extra, c.groups, {mask[0], mask[1], mask[2]});
  if (mask[0]) dx = of_input;
  if (mask[1]) dweight = of_weight;
  if (mask[2]) dbias = of_bias;
}

constexpr const char* kConvArguments =
    "(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, int "
    "groups";
constexpr const char* kTransposedConvSignature =
    "(Tensor input, Tensor weight, Tensor? bias, int[] padding, int[] output_padding, int[] "
    "stride, int[] dilation, int groups) -> Tensor";
constexpr const char* kConvGradOptions =
    "Tensor weight, int[] stride, int[] padding, int[] dilation, int groups, bool[3] ";
constexpr const char* kTransposedConvGradOptions =
    "Tensor weight, int[] padding, int[] output_padding, int[] stride, int[] dilation, int groups, "
    "bool[3] ";
constexpr const char* kMaskedConvGrads = "output_mask) -> (Tensor, Tensor, Tensor)";

}  // namespace

const Operator kConv2d({
    .schema = {"npu_conv2d", kConvArguments, ") -> Tensor"},
    .summary = "As PyTorch's `conv2d`.",
    .examples = "full(n, 4, 5, 5), full(6, 2, 3, 3), full(6), [1, 2], [1, 0], [1, 1], 2",
    .body = plain_convolution,
    .form = Form::kComposite,
    .deprecated = "torch.nn.functional.conv2d",
});

const Operator kConv2dOut(out_form(kConv2d, {"npu_conv2d.out", kConvArguments, kIntoOut},
                                   "full(n, 1, 2, 3), full(2, 1, 2, 2), None, [1, 1], [0, 0], "
                                   "[1, 1], 1, out=full(n, 2, 1, 2)"));

const Operator kConv3d({
    .schema = {"npu_conv3d", kConvArguments, ") -> Tensor"},
    .summary = "As PyTorch's `conv3d`.",
    .examples =
        "full(n, 1, 2, 2, 3), full(2, 1, 1, 2, 2), full(2), [1, 1, 2], [0, 1, 0], [1] * 3, 1",
    .body = plain_convolution,
    .form = Form::kComposite,
    .deprecated = "torch.nn.functional.conv3d",
});

const Operator kConv3dOut(out_form(kConv3d, {"npu_conv3d.out", kConvArguments, kIntoOut},
                                   "full(n, 1, 1, 2, 3), full(2, 1, 1, 2, 2), None, [1] * 3, "
                                   "[0] * 3, [1] * 3, 1, out=full(n, 2, 1, 1, 2)"));

const Operator kConvolution({
    .schema = {"npu_convolution", kConvArguments, ") -> Tensor"},
    .summary = "`conv2d` or `conv3d`, by the rank of `input`.",
    .examples = "full(n, 1, 3, 3), full(2, 1, 2, 2), None, [1, 2], [1, 0], [1, 1], 1",
    .body = plain_convolution,
    .form = Form::kComposite,
    .deprecated = "torch.nn.functional.conv2d or torch.nn.functional.conv3d",
});

const Operator kTransposedConv2d({
    .schema = {"npu_conv_transpose2d", kTransposedConvSignature},
    .summary = "As PyTorch's `conv_transpose2d`.",
    .examples = "full(n, 2, 2, 2), full(2, 1, 2, 2), full(2), [1, 0], [0, 1], [1, 2], [1, 1], 2",
    .body = plain_convolution,
    .form = Form::kComposite,
    .deprecated = "torch.nn.functional.conv_transpose2d",
});

const Operator kTransposedConvolution({
    .schema = {"npu_convolution_transpose", kTransposedConvSignature},
    .summary = "`conv_transpose2d` or `conv_transpose3d`, by the rank of `input`.",
    .examples = "full(n, 2, 2, 2), full(2, 1, 2, 2), None, [1, 0], [0, 1], [1, 2], [1, 1], 1",
    .body = plain_convolution,
    .form = Form::kComposite,
    .deprecated = "torch.nn.functional.conv_transpose2d or torch.nn.functional.conv_transpose3d",
});

const Operator kConv2dGrad({
    .schema = {"npu_conv2d_backward(Tensor input, Tensor grad_output, ", kConvGradOptions,
               kMaskedConvGrads},
    .summary = "The gradients of the input, the weight and the bias, or None where the mask is "
               "False. The weight's is float32.",
    .examples = "full(n, 1, 2, 3), full(n, 2, 1, 2), full(2, 1, 2, 2), [1, 1], [0, 0], [1, 1], 1, "
                "[True] * 3",
    .body = plain_convolution_grad,
});

const Operator kConv3dGrad(kConv2dGrad,
                           {"npu_conv3d_backward(Tensor input, Tensor grad, ", kConvGradOptions,
                            kMaskedConvGrads},
                           "full(n, 1, 1, 2, 3), full(n, 2, 1, 1, 2), full(2, 1, 1, 2, 2), "
                           "[1] * 3, [0] * 3, [1] * 3, 1, [True, False, False]");

const Operator kTransposedConv2dGrad(kConv2dGrad,
                                     {"npu_conv_transpose2d_backward(Tensor input, Tensor "
                                      "grad_output, ",
                                      kTransposedConvGradOptions, kMaskedConvGrads},
                                     "full(n, 2, 1, 2), full(n, 1, 2, 3), full(2, 1, 2, 2), "
                                     "[0, 0], [0, 0], [1, 1], [1, 1], 1, [False, True, False]");

const Operator kTransposedConv3dGrad(
    kConv2dGrad,
    {"npu_conv_transpose3d_backward(Tensor input, Tensor "
     "grad_output, ",
     kTransposedConvGradOptions, kMaskedConvGrads},
    "full(n, 2, 1, 1, 2), full(n, 1, 1, 2, 3), full(2, 1, 1, 2, "
    "2), [0] * 3, [0] * 3, [1] * 3, [1] * 3, 1, [False, False, True]");

const Operator kConvolutionGrad({
    .schema = {"npu_convolution_backward(Tensor input, Tensor grad_output, ", kConvGradOptions,
               kMaskedConvGrads},
    .summary = "The gradients of the input, the weight and the bias, or None where the mask is "
               "False.",
    .examples = "full(n, 1, 2, 3), full(n, 2, 1, 2), full(2, 1, 2, 2), [1, 1], [0, 0], [1, 1], 1, "
                "[True, False, False]",
    .body = plain_convolution_grad,
});

const Operator kTransposedConvolutionGrad(
    kConvolutionGrad,
    {"npu_convolution_transpose_backward(Tensor input, Tensor grad, ", kTransposedConvGradOptions,
     "grad_input_mask) -> (Tensor, Tensor, Tensor)"},
    "full(n, 2, 1, 2), full(n, 1, 2, 3), full(2, 1, 2, 2), [0, 0], [0, 0], [1, 1], [1, 1], 1, "
    "[True, False, False]");

}  // namespace anynpu::backend::convolution
