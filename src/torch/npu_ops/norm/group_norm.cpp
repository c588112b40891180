// Group norms with an activation after them, in float32.

#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_group_norm_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::norm {
namespace {

double number_or(const Op& op, std::string_view argument, double fallback) {
  return op.arguments()[argument].toOptional<double>().value_or(fallback);
}

Tensor in_float32(In tensor) {
  return tensor.present() ? tensor->to(at::kFloat).contiguous() : Tensor();
}

// An input of [N, C, ...], whose channels are split into groups.
struct ChannelGroups {
  ChannelGroups(Op& op, std::string_view argument)
      : input(op.tensor("input")),
        weight(op.tensor("weight")),
        bias(op.tensor("bias")),
        count(op.arguments()[argument].toInt()) {
    op.check_tensor(input, kFloats);
    op.check_rank(input, 2, Shape::kMaxRank);
    op.check(!input.shape.from(1).empty(), "only the first axis of input may be empty, got ",
             input);
    op.check(count > 0 && input.shape[1] % count == 0, argument, " must divide the ",
             input.shape[1], " channels of input, got ", count);
    for (const Arg* each : {&weight, &bias}) op.check_optional(*each, kFloats, {{input.shape[1]}});
    ops::limit_to_nonempty(op, input);
  }

  Shape statistics() const { return {input.shape[0], count}; }
  int64_t places() const { return input.shape.from(2).numel(); }

  // Declares the results. Returns the values before their activation, unless the call traces.
  Tensor normalize(const Op& op, DType dtype, Out y, Out mean, Out rstd) const {
    const double epsilon = number_or(op, "eps", 1e-5);
    op.check(epsilon >= 0, "eps must not be negative, got ", epsilon);
    Op::result(y, input.dtype, input.shape);
    for (Output* each : {&mean, &rstd}) Op::result(*each, dtype, statistics());
    if (op.traces() || input.shape.empty()) return {};
    Tensor normal;
    std::tie(normal, mean, rstd) =
        at::native_group_norm(in_float32(input), in_float32(weight), in_float32(bias),
                              input->size(0), input->size(1), places(), count, epsilon);
    return normal;
  }

  Arg input, weight, bias;
  int64_t count;
};

void group_norm_silu(Op& op, Out y, Out mean, Out rstd) {
  const ChannelGroups groups(op, "group");
  In first = groups.weight.present() ? groups.weight : groups.bias;
  if (groups.weight.present()) ops::limit_to_dtype_of(op, groups.bias, groups.weight);
  op.limit(rules::kUnlistedChip, ops::chip_is(kFromA2 | k310P), "the chip is ",
           settings().chip.name);
  const bool widens = ops::chip_is(k950) && first.present() && first.dtype != groups.input.dtype;
  Tensor normal = groups.normalize(op, widens ? kFloat32 : groups.input.dtype, y, mean, rstd);
  if (normal.defined()) y = at::silu_(normal);
}

void group_norm_swish(Op& op, Out y, Out mean, Out rstd) {
  const ChannelGroups groups(op, "num_groups");
  for (const Arg* each : {&groups.weight, &groups.bias})
    ops::limit_to_dtype_of(op, *each, groups.input);
  ops::limit_to_newer_chips(op);
  const Tensor normal = groups.normalize(op, groups.weight.dtype, y, mean, rstd);
  if (normal.defined()) y = normal.mul(number_or(op, "swish_scale", 1)).sigmoid_().mul_(normal);
}

void group_norm_swish_grad(Op& op, Out dx, Out dweight, Out dbias) {
  const ChannelGroups groups(op, "num_groups");
  const auto& [input, weight, bias, count] = groups;
  const Arg grad = op.tensor("grad"), mean = op.tensor("mean"), rstd = op.tensor("rstd");
  op.check_tensor(grad, {input.dtype}, {input.shape});
  for (const Arg* each : {&mean, &rstd}) op.check_tensor(*each, kFloats, {groups.statistics()});
  const c10::ArrayRef<c10::IValue> wanted = op.arguments()["grad_input_mask"].toListRef();
  op.check(wanted.size() == 3, "grad_input_mask must hold 3 values, got ", wanted.size());
  op.limit(rules::kFusedForm, input.shape[1] / count <= 4000,
           "a group should have at most 4000 channels, got ", input.shape[1] / count);
  Op::result(dx, input.dtype, input.shape);
  Op::result(dweight, weight.dtype, weight.shape);
  Op::result(dbias, bias.dtype, bias.shape);
  if (op.traces()) return;

  if (!input.shape.empty()) {
    const Tensor x = in_float32(input), means = in_float32(mean), rstds = in_float32(rstd);
    const Tensor gamma = in_float32(weight);
    const int64_t items = x.size(0), channels = x.size(1);
    const Tensor normal = x.view({items, count, -1})
                              .sub(means.unsqueeze(2))
                              .mul_(rstds.unsqueeze(2))
                              .view({items, channels, -1})
                              .mul_(gamma.unsqueeze(1))
                              .add_(bias->unsqueeze(1));
    // The slope of z * sigmoid(s * z) is that of silu at s * z.
    const Tensor dnormal = at::silu_backward(
        in_float32(grad), normal.mul_(number_or(op, "swish_scale", 1)).view_as(x));
    std::tie(dx, dweight, dbias) =
        at::native_group_norm_backward(dnormal, x, means, rstds, gamma, items, channels,
                                       groups.places(), count, {true, true, true});
  }
  if (input.shape.empty() || !wanted[1].toBool()) dweight = weight->new_zeros(weight->sizes());
  if (input.shape.empty() || !wanted[2].toBool()) dbias = bias->new_zeros(bias->sizes());
}

}  // namespace

const Operator kGroupNormSilu({
    .schema = "npu_group_norm_silu(Tensor input, Tensor? weight, Tensor? bias, int group, float "
              "eps=0.00001) -> (Tensor, Tensor, Tensor)",
    .summary = "`silu` of PyTorch's `group_norm`, and each group's `mean` and `rstd`.",
    .examples = "half(n, 8, 3), half(8), half(8), 2",
    .body = group_norm_silu,
    .base_formats = kAllFamilies,
});

const Operator kGroupNormSwishGrad({
    .schema = "npu_group_norm_swish_grad(Tensor grad, Tensor input, int num_groups, Tensor weight, "
              "Tensor bias, Tensor mean, Tensor rstd, bool[3] grad_input_mask, float? "
              "swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
    .summary =
        "The gradients of `input`, `weight` and `bias`. The last two are zero where the mask "
        "leaves them out.",
    .examples = "full(n, 8, 3), full(n, 8, 3), 2, full(8), full(8), full(n, 2), full(n, 2), [True, "
                "True, True]",
    .body = group_norm_swish_grad,
    .base_formats = kAllFamilies,
});

const Operator kGroupNormSwish({
    .schema = "npu_group_norm_swish(Tensor input, int num_groups, Tensor weight, Tensor bias, "
              "float? eps=1e-5, float? swish_scale=1.0) -> (Tensor, Tensor, Tensor)",
    .summary = "`y * sigmoid(swish_scale * y)` for the `y` of PyTorch's `group_norm`, and each "
               "group's `mean` and `rstd`.",
    .examples = "half(n, 8, 3), 2, half(8), half(8), swish_scale=1.5",
    .body = group_norm_swish,
    .gradient = {.inputs = "input weight bias",
                 .saves = "input weight bias 1 2",
                 .formula =
                     [](const Saved& s) {
                       return kGroupNormSwishGrad({s.grad(), s["input"], s["num_groups"],
                                                   s["weight"], s["bias"], s.result(1), s.result(2),
                                                   c10::List<bool>{true, true, true},
                                                   s["swish_scale"]});
                     }},
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::norm
