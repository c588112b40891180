// Deformable convolution (Dai et al., arXiv 1703.06211, and Zhu et al., arXiv 1811.11168): each
// window is sampled at shifted places, and the samples are convolved with the window as the stride.

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/stack.h>

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::convolution {
namespace {

constexpr int64_t kLargestStep = INT32_MAX / 4;

// The plan that both directions share. Its arrays have the height first.
struct Deformation {
  explicit Deformation(Op& op)
      : input(op.tensor("input")),
        weight(op.tensor("weight")),
        offset(op.tensor("offset")),
        groups(op.arguments()["groups"].toInt()),
        offset_groups(op.arguments()["deformable_groups"].toInt()),
        parts(op.arguments()["modulated"].toBool() ? 3 : 2),
        stride(check_steps(op, "stride")),
        dilation(check_steps(op, "dilation")) {
    for (const Arg* each : {&input, &weight, &offset}) {
      op.check_tensor(*each, kFloats);
      op.check_rank(*each, 4);
      op.check(!each->shape.empty(), each->name, " must not be empty, got shape ", each->shape);
    }
    const Size channels = input.shape[1];
    op.check(groups > 0 && weight.shape[0] % groups == 0 && channels % groups == 0 &&
                 weight.shape[1] == channels / groups,
             "weight must split its outputs and the channels of input into ", groups,
             " groups, got ", weight, " and ", input);
    op.check(offset_groups > 0 && channels % offset_groups == 0,
             "deformable_groups must divide the channels of ", input, ", got ", offset_groups);
    check_windows(op);
    op.check_shape(offset, {input.shape[0], parts * offset_groups * window[0] * window[1],
                            positions[0], positions[1]});
  }

  static std::array<int64_t, 2> check_steps(Op& op, std::string_view argument) {
    const Ints steps = op.integers(argument);
    op.check(steps.size() == 4 && steps[0] == 1 && steps[1] == 1, argument,
             " must be [1, 1, height, width], got ", c10::IntArrayRef(steps.data(), steps.size()));
    for (const int64_t step : steps) op.check_between(argument, step, 1, kLargestStep);
    return {steps[2], steps[3]};
  }

  void check_windows(Op& op) {
    const Ints sizes = op.integers("kernel_size"), pads = op.integers("padding");
    op.check(sizes.size() == 2 && sizes[0] == weight.shape[2] && sizes[1] == weight.shape[3],
             "kernel_size must be the last two sizes of ", weight, ", got ",
             c10::IntArrayRef(sizes.data(), sizes.size()));
    op.check(pads.size() == 4, "padding must be [top, bottom, left, right], got ", pads.size(),
             " elements");
    for (const int64_t pad : pads) op.check_between("padding", pad, 0, kLargestStep);
    for (const size_t axis : {0U, 1U}) {
      window.at(axis) = sizes[axis];
      margin.at(axis) = pads[2 * axis];
      const Size room = input.shape.sizes()[2 + axis] + pads[2 * axis] + pads[2 * axis + 1] -
                        dilation.at(axis) * (sizes[axis] - 1);
      op.check(room > 0, "the dilated weight must fit into the padded input, got ", weight, " and ",
               input);
      positions.at(axis) = (room - 1) / stride.at(axis) + 1;
    }
  }

  // Older chips convert everything to float32.
  static DType result_like(In tensor) { return ops::chip_is(k950) ? tensor.dtype : kFloat32; }
  Shape output_shape() const { return offset.shape.with_size(1, weight.shape[0]); }
  Shape samples_shape() const {
    return input.shape.before(2) + Shape{positions[0] * window[0], positions[1] * window[1]};
  }

  Arg input, weight, offset;
  int64_t groups, offset_groups, parts;
  std::array<int64_t, 2> stride, dilation, window{}, margin{};
  std::array<Size, 2> positions;
};

// Bilinear interpolation in float32. Its tensors are [N, offset groups, channels or 1, samples].
class BilinearSampler {
 public:
  explicit BilinearSampler(const Deformation& plan) : plan_(plan) {
    const Tensor framed = at::constant_pad_nd(plan.input->to(at::kFloat), {1, 1, 1, 1});
    framed_sizes_ = framed.sizes().vec();
    pixels_ = by_group(framed);
    // From [N, part, group, Kh, Kw, H, W] to [part, N, group, H, Kh, W, Kw].
    const Tensor parts =
        plan.offset->to(at::kFloat)
            .unflatten(1, {plan.parts, plan.offset_groups, plan.window[0], plan.window[1]})
            .permute({1, 0, 2, 5, 3, 6, 4});
    sample_axes_ = parts.sizes().slice(3).vec();
    rows_ = locate(0, parts[1].add(unshifted(0).unsqueeze(2).unsqueeze(3)));
    columns_ = locate(1, parts[0].add(unshifted(1)));
    if (plan.parts == 3) mask_ = parts[2].flatten(2).unsqueeze(2);
  }

  Tensor samples() const {
    const Tensor sums = pixels_.new_zeros(samples_sizes());
    for (const Side& row : rows_) {
      for (const Side& column : columns_)
        sums.addcmul_(pixels_.gather(3, corner(row, column)), row.share.mul(column.share));
    }
    return (mask_.defined() ? sums.mul_(mask_) : sums).view(plain(plan_.samples_shape()));
  }

  // Those of the input and the offsets.
  std::array<Tensor, 2> gradients(const Tensor& samples_grad) const {
    const Tensor grad = by_group(samples_grad), pixel_grads = pixels_.new_zeros(pixels_.sizes());
    const Tensor masked = mask_.defined() ? grad.mul(mask_) : grad;
    // A sample's derivatives by x, y and the mask. Neighbours cancel before channels add up.
    Tensors parts;
    for (int i = 0; i < 3; ++i) parts.push_back(grad.new_zeros(grad.sizes()));
    for (const Side& row : rows_) {
      for (const Side& column : columns_) {
        const Tensor places = corner(row, column), share = row.share.mul(column.share);
        pixel_grads.scatter_add_(3, places, masked.mul(share));
        const Tensor found = pixels_.gather(3, places);
        parts[0].addcmul_(found, row.share, column.slope);
        parts[1].addcmul_(found, column.share, row.slope);
        parts[2].addcmul_(found, share);
      }
    }
    for (Tensor& part : parts) part = part.mul_(grad).sum(2, /*keepdim=*/true);
    parts.resize(plan_.parts);
    if (mask_.defined()) {
      parts[0].mul_(mask_);
      parts[1].mul_(mask_);
    }
    const Tensor offset_grads = at::stack(parts, 1).squeeze(3).unflatten(3, sample_axes_);
    return {pixel_grads.view(framed_sizes_).slice(2, 1, -1).slice(3, 1, -1),
            offset_grads.permute({0, 1, 2, 4, 6, 3, 5})};
  }

 private:
  // One of a sample's two neighbours along an axis.
  struct Side {
    Tensor place;  // In the frame of zeros, if it is outside the image.
    Tensor share;
    int slope = 0;  // Of the share, by the sample's coordinate.
  };

  Tensor by_group(const Tensor& images) const {
    return images.contiguous().view(
        {images.size(0), plan_.offset_groups, -1, images.size(2) * images.size(3)});
  }

  std::array<int64_t, 4> samples_sizes() const {
    return {pixels_.size(0), pixels_.size(1), pixels_.size(2), rows_[0].place.size(3)};
  }

  // [positions, window].
  Tensor unshifted(size_t axis) const {
    const auto steps = [&](int64_t count, int64_t step) {
      return at::arange(count, pixels_.options()).mul_(step);
    };
    return steps(plan_.positions.at(axis), plan_.stride.at(axis))
        .sub_(plan_.margin.at(axis))
        .unsqueeze(1)
        .add(steps(plan_.window.at(axis), plan_.dilation.at(axis)));
  }

  std::array<Side, 2> locate(size_t axis, const Tensor& shifted) const {
    const Tensor coordinates = shifted.flatten(2).unsqueeze(2), below = coordinates.floor();
    const int64_t last = framed_sizes_[2 + axis] - 1;
    // Clamping before the cast keeps it defined, and after it keeps the place exact.
    const Tensor whole = below.nan_to_num().clamp_(-2, last).to(at::kLong);
    const Tensor beyond = coordinates.sub(below);
    return {Side{whole.add(1).clamp_(0, last), beyond.neg().add_(1), -1},
            Side{whole.add(2).clamp_(0, last), beyond, 1}};
  }

  Tensor corner(const Side& row, const Side& column) const {
    return column.place.add(row.place, framed_sizes_[3]).expand(samples_sizes());
  }

  const Deformation& plan_;
  std::vector<int64_t> framed_sizes_, sample_axes_;
  Tensor pixels_, mask_;
  std::array<Side, 2> rows_, columns_;
};

void deformable_conv2d(Op& op, Out y, Out samples) {
  const Deformation plan(op);
  const Arg bias = op.tensor("bias");
  op.check_optional(bias, kFloats, {{plan.weight.shape[0]}});
  const int64_t area = plan.window[0] * plan.window[1];
  op.limit(rules::kFusedForm, op.traces() || (area <= 2048 && area * plan.weight.shape[1] <= 65535),
           "a window has up to 2,048 places and 65,535 values, got ", plan.weight);
  Op::result(y, Deformation::result_like(plan.input), plan.output_shape());
  Op::result(samples, y.dtype, plan.samples_shape());
  if (op.traces()) return;

  samples = BilinearSampler(plan).samples();
  y = at::conv2d(*samples, plan.weight->to(at::kFloat),
                 bias.present() ? bias->to(at::kFloat) : Tensor(), plan.window,
                 c10::IntArrayRef{0, 0}, {1, 1}, plan.groups);
}

void deformable_conv2d_grad(Op& op, Out dinput, Out dweight, Out doffset, Out dbias) {
  const Deformation plan(op);
  const Arg grad = op.tensor("grad_output"), samples = op.tensor("offset_out");
  op.check_tensor(grad, kFloats, {plan.output_shape()});
  op.check_tensor(samples, kFloats, {plan.samples_shape()});
  Op::result(dinput, Deformation::result_like(plan.input), plan.input.shape);
  Op::result(dweight, Deformation::result_like(plan.weight), plan.weight.shape);
  Op::result(doffset, Deformation::result_like(plan.offset), plan.offset.shape);
  Op::result(dbias, Deformation::result_like(grad), {plan.weight.shape[0]});
  if (op.traces()) return;

  const auto [samples_grad, weight_grad, bias_grad] = at::convolution_backward(
      grad->to(at::kFloat), samples->to(at::kFloat), plan.weight->to(at::kFloat),
      plain(dbias.shape), plan.window, {0, 0}, {1, 1}, /*transposed=*/false, {0, 0}, plan.groups,
      {true, true, true});
  const auto [input_grad, offset_grad] = BilinearSampler(plan).gradients(samples_grad);
  dinput = input_grad;
  dweight = weight_grad;
  doffset = offset_grad;
  dbias = bias_grad;
}

constexpr const char* kDeformableOptions =
    "int[2] kernel_size, int[] stride, int[] padding, int[4] dilation=[1,1,1,1], int groups=1, int "
    "deformable_groups=1, bool modulated=True) -> ";

}  // namespace

const Operator kDeformableConv2dGrad({
    .schema =
        {"npu_deformable_conv2dbk(Tensor input, Tensor grad_output, Tensor offset_out, Tensor "
         "weight, Tensor offset, ",
         kDeformableOptions, "(Tensor, Tensor, Tensor, Tensor)"},
    .summary = "The gradients of `input`, `weight`, `offset` and `bias`. `offset_out` is the "
               "forward call's second result.",
    .examples = "full(n, 2, 3, 3), full(n, 3, 2, 2), full(n, 2, 4, 4), full(3, 2, 2, 2), full(n, "
                "12, 2, 2) / 2, [2, 2], [1, 1, 1, 1], [0, 0, 0, 0]",
    .body = deformable_conv2d_grad,
});

const Operator kDeformableConv2d({
    .schema = {"npu_deformable_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor? bias, ",
               kDeformableOptions, "(Tensor, Tensor)"},
    .summary =
        "Deformable convolution, and the `[N, C, H * Kh, W * Kw]` samples that it convolves. "
        "The channels of `offset` are `[part, deformable_groups, Kh, Kw]`, and the parts "
        "are x, y and, if `modulated`, a factor. Results are float32, except on a 950.",
    .examples = "full(n, 2, 3, 3), full(3, 2, 2, 2), full(n, 12, 2, 2) / 2, full(3), [2, 2], [1, "
                "1, 1, 1], [0, 0, 0, 0]",
    .body = deformable_conv2d,
    .gradient = {.inputs = "input weight offset bias",
                 .saves = "input weight offset 1",
                 .formula =
                     [](const Saved& s) {
                       return kDeformableConv2dGrad({s["input"], s.grad(), s.result(1), s["weight"],
                                                     s["offset"], s["kernel_size"], s["stride"],
                                                     s["padding"], s["dilation"], s["groups"],
                                                     s["deformable_groups"], s["modulated"]});
                     }},
});

}  // namespace anynpu::backend::convolution
