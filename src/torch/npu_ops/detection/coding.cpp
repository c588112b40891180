#include <ATen/TensorOperators.h>

#include <cmath>
#include <numbers>

#include "ops/core/limits.h"
#include "torch/npu_ops/detection/boxes.h"

// Boxes as offsets from anchors, and back (Girshick et al., arXiv 1311.2524, appendix C).
namespace anynpu::backend::detection {
namespace {

constexpr double kDegree = std::numbers::pi / 180;

double coefficient(const Op& op, std::string_view kind, int64_t column) {
  return op.arguments()[concat(kind, column)].toDouble();
}

void check_partners(const Op& op, In anchors, In others) {
  op.check_tensor(others, kBoxDTypes, {{check_rows(op, anchors, 4), 4}});
}

void encode_boxes(Op& op, Out y) {
  const Arg anchors = op.tensor("anchor_box"), truths = op.tensor("ground_truth_box");
  check_partners(op, anchors, truths);
  Op::result(y, anchors.dtype, anchors.shape);
  if (op.traces()) return;

  const Centred from(*anchors, 1), to(*truths, 1);
  const Tensor size = from.size + 1, ratio = (to.size + 1) / size;
  if (!settings().chip.has_inf_nan()) ratio.abs_();
  const Tensor deltas =
      at::cat({(to.centre - from.centre) / size, ratio.log()}, 1).to(at::kHalf).to(at::kFloat);
  for (int64_t k = 0; k < 4; ++k) {
    deltas.select(1, k).sub_(coefficient(op, "means", k)).div_(coefficient(op, "stds", k));
  }
  y = deltas.to(at::kHalf);
}

void decode_boxes(Op& op, Out y) {
  const Arg rois = op.tensor("rois"), given = op.tensor("deltas");
  check_partners(op, rois, given);
  const Ints image = op.integers("max_shape");
  op.check(image.size() == 2, "max_shape must be a height and a width, got ", image.size(),
           " values");
  for (const int64_t side : image) op.check_between("max_shape", side, 1, INT32_MAX);
  const double clip = op.arguments()["wh_ratio_clip"].toDouble();
  op.check(clip > 0 && std::isfinite(clip), "wh_ratio_clip must be positive, got ", clip);
  Op::result(y, rois.dtype, rois.shape);
  if (op.traces()) return;

  const Tensor deltas = given->to(at::kFloat, false, /*copy=*/true);
  for (int64_t k = 0; k < 4; ++k) {
    deltas.select(1, k).mul_(coefficient(op, "stds", k)).add_(coefficient(op, "means", k));
  }
  const Centred from(*rois, 1);
  const double most = std::abs(std::log(clip));
  const Tensor size = from.size + 1, centre = from.centre + size * deltas.slice(1, 0, 2);
  const Tensor reach = (size * deltas.slice(1, 2).clamp(-most, most).exp_() - 1) / 2;
  y = at::cat({centre - reach, centre + reach}, 1);
  for (int64_t k = 0; k < 4; ++k) y->select(1, k).clamp_(0, image[1 - k % 2] - 1);
}

void encode_for_yolo(Op& op, In anchors, In truths, In stride, Out y) {
  constexpr double kLeast = 1e-6;
  check_partners(op, anchors, truths);
  const Size count = anchors.shape[0];
  op.check(count.symbolic() || count <= 20480,
           "anchor_boxes only support max [20480] num, but got num ", count);
  op.check_tensor(stride, {kInt32, kInt16, kInt8, kUInt8}, {{count}});
  Op::result(y, truths.dtype, truths.shape);
  if (op.traces()) return;

  const Centred from(*anchors, 1), to(*truths, 1);
  const Tensor within_cell = (to.centre - from.centre) / stride->unsqueeze(1) + 0.5;
  y = at::cat(
      {within_cell.clamp_(kLeast, 1 - kLeast), (to.size / from.size).clamp_min_(kLeast).log_()}, 1);
}

void check_rotated(Op& op, In anchors, In others, In weight, Out y) {
  op.check_rank(anchors, 3);
  for (const Arg* boxes : {&anchors, &others}) {
    op.check_tensor(*boxes, kBoxDTypes, {{anchors.shape[0], 5, anchors.shape[2]}});
  }
  op.check_tensor(weight, kFloats, {{5}});
  Op::result(y, anchors.dtype, anchors.shape);
  if (op.traces()) return;
  // Ascend reads it on the host too.
  op.unsupported("weight", op.read(weight->ne(1).any())[0] != 0,
                 "with values other than 1, whose effect is not published");
}

Tensor slope_of(const Centred& boxes) { return (boxes.rest * kDegree).tan_(); }

void encode_rotated(Op& op, In anchors, In truths, In weight, Out y) {
  check_rotated(op, anchors, truths, weight, y);
  if (op.traces()) return;
  const Centred from(*anchors, 1), to(*truths, 1);
  y = at::cat({(to.centre - from.centre) / from.size, (to.size / from.size).log_(),
               slope_of(to) - slope_of(from)},
              1);
}

void decode_rotated(Op& op, In anchors, In given, In weight, Out y) {
  check_rotated(op, anchors, given, weight, y);
  if (op.traces()) return;
  const Centred from(*anchors, 1);
  const Tensor deltas = given->to(at::kFloat);
  const Tensor centre = from.centre + from.size * deltas.slice(1, 0, 2);
  const Tensor reach = from.size * deltas.slice(1, 2, 4).exp() / 2;
  const Tensor angle = (slope_of(from) + deltas.slice(1, 4)).atan_() / kDegree;
  y = at::cat({centre - reach, centre + reach, angle}, 1);
}

constexpr const char* kCoefficients =
    "float means0, float means1, float means2, float means3, float stds0, float stds1, float "
    "stds2, float stds3";

}  // namespace

const Operator kEncodeBoxes({
    .schema = {"npu_bounding_box_encode(Tensor anchor_box, Tensor ground_truth_box, ",
               kCoefficients, ") -> Tensor"},
    .summary = "Faster R-CNN's offsets of truths from anchors, less the means and over the "
               "deviations. A box includes both its corners. The values have float16's precision.",
    .examples = "full(n, 4), full(n, 4), 0, 0, 0, 0, 1, 1, 2, 2",
    .body = encode_boxes,
    .deprecated = "",
});

const Operator kDecodeBoxes({
    .schema = {"npu_bounding_box_decode(Tensor rois, Tensor deltas, ", kCoefficients,
               ", int[1] max_shape, float wh_ratio_clip) -> Tensor"},
    .summary = "The inverse of `npu_bounding_box_encode`, clipped to the image. A side changes by "
               "at most the factor `wh_ratio_clip`, either way.",
    .examples = "full(n, 4), full(n, 4), 0, 0, 0, 0, 1, 1, 1, 1, [20, 30], 0.1",
    .body = decode_boxes,
    .deprecated = "",
});

const Operator kEncodeForYolo({
    .schema = "npu_yolo_boxes_encode(Tensor self, Tensor gt_bboxes, Tensor stride, bool "
              "performance_mode=False) -> Tensor",
    .summary = "YOLOv3's targets, for up to 20,480 anchors: the place of each truth's centre in "
               "its anchor's cell, and the logarithms of the ratios of their sides.",
    .examples = "full(n, 4), full(n, 4), data(ints(8, n) + 1)",
    .body = encode_for_yolo,
    .hints = "performance_mode",
    .deprecated = "",
});

const Operator kEncodeRotated({
    .schema = "npu_rotated_box_encode(Tensor self, Tensor gt_bboxes, Tensor weight) -> Tensor",
    .summary =
        "The offsets of truths from anchors, for a `weight` of ones. Both are `[b, 5, n]`: two "
        "corners and an angle in degrees, whose offset is the difference of the tangents.",
    .examples = "full(2, 5, n).cumsum(1), full(2, 5, n).cumsum(1), tensor([1.0] * 5)",
    .body = encode_rotated,
});

const Operator kDecodeRotated({
    .schema = "npu_rotated_box_decode(Tensor self, Tensor deltas, Tensor weight) -> Tensor",
    .summary = "The inverse of `npu_rotated_box_encode`.",
    .examples = "full(2, 5, n).cumsum(1), full(2, 5, n), tensor([1.0] * 5)",
    .body = decode_rotated,
});

}  // namespace anynpu::backend::detection
