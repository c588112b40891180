#include <ATen/ops/conv2d.h>

#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::convolution {
namespace {

// The values for the height and the width.
c10::IntArrayRef check_pair(const Op& op, std::string_view argument, Ints values, int64_t least) {
  op.check(values.size() >= 2, argument, " must have 2 elements, got ", values.size());
  for (const int64_t value : values) op.check_between(argument, value, least, INT32_MAX / 4);
  op.no_effect(argument, values.size() > 2, "beyond its first two elements");
  return {values.data(), 2};
}

void plain_conv2d(Op& op, In input, In weight, In bias, Ints strides, Ints paddings, Ints dilations,
                  int64_t groups, Out y) {
  op.check_tensor(input, kFloats);
  op.check_tensor(weight, {input.dtype});
  op.check_rank(input, 4);
  op.check_rank(weight, 4);
  op.check(groups > 0 && !weight.shape.empty() && weight.shape[0] % groups == 0 &&
               weight.shape[1] * groups == input.shape[1],
           "weight must not be empty, and must split its outputs and the channels of input into ",
           groups, " groups, got ", weight, " and ", input);
  op.check_optional(bias, {input.dtype}, {{weight.shape[0]}});
  const c10::IntArrayRef stride = check_pair(op, "stride", strides, 1),
                         padding = check_pair(op, "padding", paddings, 0),
                         dilation = check_pair(op, "dilation", dilations, 1);
  for (const int axis : {0, 1}) {
    const Size size = input.shape[2 + axis];
    op.check(size > 0 && size + 2 * padding[axis] > dilation[axis] * (weight.shape[2 + axis] - 1),
             "the dilated weight must fit into the padded input, got ", weight, " and ", input);
  }
  y = at::conv2d(*input, *weight, *bias, stride, padding, dilation, groups).contiguous();
}

}  // namespace

const Operator kConv2d({
    .schema = "npu_conv2d(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
              "int[] dilation, int groups) -> Tensor",
    .summary = "As PyTorch's `conv2d`.",
    .examples = "full(n, 4, 5, 5), full(6, 2, 3, 3), full(6), [1, 2], [1, 0], [1, 1], 2",
    .body = plain_conv2d,
    .form = Form::kComposite,
    .deprecated = "torch.nn.functional.conv2d",
});

}  // namespace anynpu::backend::convolution
