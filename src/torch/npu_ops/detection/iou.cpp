#include <ATen/TensorOperators.h>

#include "ops/core/limits.h"
#include "ops/detection/overlap.h"
#include "ops/detection/similarity.h"
#include "torch/npu_ops/detection/boxes.h"

namespace anynpu::backend::detection {
namespace {

using ops::detection::RotatedOverlaps;
using ops::detection::Similarity;

void upright_ious(Op& op, In bboxes, In gtboxes, int64_t mode, Out y) {
  constexpr double kMargin = 0.01;
  for (const Arg* boxes : {&bboxes, &gtboxes}) {
    op.check_rank(*boxes, 2);
    op.check_tensor(*boxes, {kFloat32, kFloat16, kBFloat16, kInt32, kInt64},
                    {{boxes->shape[0], 4}});
  }
  op.check_between("mode", mode, 0, 1);
  Op::result(y, bboxes.dtype, {gtboxes.shape[0], bboxes.shape[0]});
  if (op.traces()) return;

  const bool is_950 = ops::chip_is(k950);
  const c10::ScalarType stored = is_950 ? at::kFloat : at::kHalf;
  const Tensor a = bboxes->to(stored).to(at::kFloat);
  const Tensor b = gtboxes->to(stored).to(at::kFloat).unsqueeze(1);
  const Tensor low = a.slice(-1, 0, 2).maximum(b.slice(-1, 0, 2));
  const Tensor high = a.slice(-1, 2).minimum(b.slice(-1, 2));
  const Tensor shared = (high - low).add_(is_950 ? kMargin : 0).clamp_min_(0).prod(-1);
  Tensor whole = (Centred(b, -1).size + kMargin).prod(-1);
  if (mode == 0) whole = whole + (Centred(a, -1).size + kMargin).prod(-1) - shared;
  y = (shared / whole).to(stored);
}

// An operator's arguments, less the gradient that arrives.
struct Pairs {
  Pairs(Op& call, std::string_view first)
      : op(call), boxes(op.tensor(first)), truths(op.tensor("gtboxes")) {
    using enum Similarity::Kind;
    const Arguments& given = op.arguments();
    const int64_t mode = given["mode"].toInt();
    kernel = {.kind = op.name().starts_with("npu_giou")   ? kGeneralized
                      : op.name().starts_with("npu_diou") ? kDistance
                                                          : kComplete,
              .centred = given["trans"].toBool(),
              .crossed = given["is_cross"].toBool(),
              .over_truth = mode == 1};
    op.check_between("mode", mode, 0, 1);
    is_usual = kernel.centred && !kernel.crossed && mode == 0;
    op.check(is_usual || kernel.kind != kGeneralized,
             "giou backward only support trans==True, is_cross==False, mode==0('iou')");
    for (const Arg* set : {&boxes, &truths}) op.check_rank(*set, 2);
    op.check_tensor(boxes, kBoxDTypes, {{4, boxes.shape[1]}});
    op.check_tensor(truths, kBoxDTypes, {{4, (kernel.crossed ? truths : boxes).shape[1]}});
    dtype = boxes.dtype == kFloat16 ? kFloat16 : truths.dtype;
    shape = kernel.kind == kGeneralized
                ? Shape{boxes.shape[1], 1}
                : Shape{kernel.crossed ? truths.shape[1] : Size(1), boxes.shape[1]};
  }

  Tensor run(const Shape& result) {
    ops::Tensor y;
    op.output(y, kFloat32, result);
    kernel.count = y.numel();
    kernel.sets = {floats(op, *boxes), floats(op, *truths)};
    kernel.sizes = {boxes.shape[1], truths.shape[1]};
    kernel.y = y.as<float>();
    op.launch(kernel);
    return op.made(y);
  }

  Op& op;
  Arg boxes;
  Arg truths;
  Similarity kernel;
  bool is_usual = false;
  DType dtype = kUndefined;
  Shape shape;
};

void similarity(Op& op, Out y) {
  Pairs pairs(op, "self");
  if (pairs.kernel.kind == Similarity::Kind::kComplete && ops::chip_is(k950)) {
    op.check(!pairs.kernel.crossed && pairs.boxes.shape[1] % 1024 == 0,
             "the 950 takes a multiple of 1024 boxes, and is_cross=False, got ", pairs.boxes);
  }
  Op::result(y, pairs.dtype, pairs.shape);
  if (!op.traces()) y = pairs.run(pairs.shape);
}

void similarity_grad(Op& op, Out dboxes, Out dtruths) {
  Pairs pairs(op, "bboxes");
  const Arg grad = op.tensor("grad");
  op.check_tensor(grad, kBoxDTypes, {pairs.shape, {pairs.shape.numel()}, {1, pairs.shape.numel()}});
  op.limit(rules::kFusedForm, pairs.is_usual,
           "the gradient is asked for without trans=True, is_cross=False and mode=0");
  Op::result(dboxes, pairs.dtype, pairs.boxes.shape);
  Op::result(dtruths, pairs.dtype, pairs.truths.shape);
  if (op.traces()) return;

  pairs.kernel.grad = floats(op, *grad);
  // Without pairs there is no `grad` to tell the kernel its job by.
  const bool none = grad.shape.empty();
  dboxes = none ? pairs.boxes->new_zeros(pairs.boxes->sizes()) : pairs.run(pairs.boxes.shape);
  pairs.kernel.side = 1;
  dtruths = none ? pairs.truths->new_zeros(pairs.truths->sizes()) : pairs.run(pairs.truths.shape);
}

Tensors through_pairs(const Operator& backward, const Saved& s) {
  const torch::jit::Stack grads = backward.by_name([&](std::string_view name) {
    if (name == "atan_sub") return c10::IValue();
    return name == "grad" ? c10::IValue(s.grad()) : s[name == "bboxes" ? "self" : name];
  });
  return {grads[0].toTensor(), grads[1].toTensor()};
}

void measure_rotated(Op& op, In self, In queries, bool corners, RotatedOverlaps::Measure measure,
                     Out y) {
  for (const Arg* boxes : {&self, &queries}) {
    op.check_rank(*boxes, 3);
    op.check_tensor(*boxes, kBoxDTypes, {{self.shape[0], boxes->shape[1], 5}});
  }
  Op::result(y, self.dtype, {self.shape[0], self.shape[1], queries.shape[1]});
  if (op.traces()) return;

  const auto read = [&](In boxes) {
    if (!corners) return floats(op, *boxes);
    const Centred parts(*boxes, 2);
    return floats(op, at::cat({parts.centre, parts.size, parts.rest}, 2));
  };
  ops::Tensor values;
  op.output(values, kFloat32, y.shape);
  op.launch(RotatedOverlaps{values.numel(), self.shape[1], queries.shape[1], measure, read(self),
                            read(queries), values.as<float>()});
  y = op.made(values);
}

void rotated_ious(Op& op, In self, In queries, bool corners, bool is_cross, double v_threshold,
                  double e_threshold, Out y) {
  op.unsupported("is_cross", !is_cross, "when it is False");
  op.no_effect("v_threshold", v_threshold != 0, "on any chip");
  op.no_effect("e_threshold", e_threshold != 0, "on any chip");
  op.check_rank(queries, 3);
  op.limit(rules::kFusedForm, op.traces() || queries.shape[1] <= 1600, "there are ", queries);
  measure_rotated(op, self, queries, corners, RotatedOverlaps::Measure::kOverUnion, y);
}

void rotated_areas(Op& op, In self, In queries, bool corners, Out y) {
  measure_rotated(op, self, queries, corners, RotatedOverlaps::Measure::kArea, y);
}

}  // namespace

const Operator kIou({
    .schema = "npu_iou(Tensor bboxes, Tensor gtboxes, int mode=0) -> Tensor",
    .summary =
        "`[m, n]` overlaps of `m` truths with `n` boxes, over their union, or in mode 1 over "
        "the truth. Each box's sides count 0.01 longer. The 950 lengthens the overlap's too; "
        "other chips round the boxes and the result to float16.",
    .examples = "full(n, 4).sort()[0], full(3, 4).sort()[0]",
    .body = upright_ious,
    .deprecated = "",
});

const Operator kPtIou({
    .schema = "npu_ptiou(Tensor bboxes, Tensor gtboxes, int mode=0) -> Tensor",
    .summary = "As `npu_iou`.",
    .examples = "full(n, 4).sort()[0], full(3, 4).sort()[0]",
    .body = upright_ious,
    .deprecated = "torch_npu.npu_iou",
});

const Operator kGiouGrad({
    .schema =
        "npu_giou_backward(Tensor grad, Tensor bboxes, Tensor gtboxes, bool trans=False, bool "
        "is_cross=False, int mode=0) -> (Tensor, Tensor)",
    .summary = "The gradients of both sets of boxes.",
    .examples = "full(1, n), full(4, n), full(4, n), True",
    .body = similarity_grad,
});

const Operator kDiouGrad(kGiouGrad,
                         "npu_diou_backward(Tensor grad, Tensor bboxes, Tensor gtboxes, bool "
                         "trans=False, bool is_cross=False, int mode=0) -> (Tensor, Tensor)");

const Operator kCiouGrad({
    .schema =
        "npu_ciou_backward(Tensor grad, Tensor bboxes, Tensor gtboxes, Tensor? atan_sub, bool "
        "trans=False, bool is_cross=True, int mode=0) -> (Tensor, Tensor)",
    .summary = "The gradients of both sets of boxes.",
    .examples = "full(1, n), full(4, n), full(4, n), None, True, False",
    .body = similarity_grad,
    .chips = kBeforeA2 | kA2 | kA3,
    .hints = "atan_sub",
});

const Operator kGiou({
    .schema = "npu_giou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=False, int "
              "mode=0) -> Tensor",
    .summary = "The generalized IoU, `[n, 1]`, of pairs of boxes `[4, n]`, each a centre and a "
               "size. It takes only `trans=True`, `is_cross=False` and mode 0.",
    .examples = "full(4, n), full(4, n), True",
    .body = similarity,
    .gradient = {.inputs = "self gtboxes",
                 .saves = "self gtboxes",
                 .formula = [](const Saved& s) { return through_pairs(kGiouGrad, s); }},
    .deprecated = "",
});

const Operator kDiou({
    .schema = "npu_diou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=False, int "
              "mode=0) -> Tensor",
    .summary = "The distance IoU of boxes `[4, n]`: `[1, n]` for pairs, or `[m, n]` with "
               "`is_cross`. A box is two corners, or with `trans` a centre and a size. Mode 1 "
               "divides the overlap by the truth's area.",
    .examples = "full(4, n), full(4, n), True",
    .body = similarity,
    .gradient = {.inputs = "self gtboxes",
                 .saves = "self gtboxes",
                 .formula = [](const Saved& s) { return through_pairs(kDiouGrad, s); }},
    .deprecated = "",
});

const Operator kCiou({
    .schema = "npu_ciou(Tensor self, Tensor gtboxes, bool trans=False, bool is_cross=True, int "
              "mode=0, bool atan_sub_flag=False) -> Tensor",
    .summary = "The complete IoU, with the arguments of `npu_diou`. The weight of the aspect ratio "
               "is a constant to the gradient. The 950 takes only pairs, in multiples of 1,024.",
    .examples = "full(4, n) + 2, full(4, n) + 2, True, False",
    .body = similarity,
    .hints = "atan_sub_flag",
    .gradient = {.inputs = "self gtboxes",
                 .saves = "self gtboxes",
                 .formula = [](const Saved& s) { return through_pairs(kCiouGrad, s); }},
    .deprecated = "",
});

const Operator kRotatedIou({
    .schema = "npu_rotated_iou(Tensor self, Tensor query_boxes, bool trans=False, int mode=0, bool "
              "is_cross=True, float v_threshold=0.0, float e_threshold=0.0) -> Tensor",
    .summary = "The areas of `npu_rotated_overlaps` over the union. `is_cross` must be True.",
    .examples = "full(2, n, 5), full(2, 3, 5)",
    .body = rotated_ious,
    .unsupported = "mode",
    .deprecated = "",
});

const Operator kRotatedOverlaps({
    .schema = "npu_rotated_overlaps(Tensor self, Tensor query_boxes, bool trans=False) -> Tensor",
    .summary = "The areas `[b, n, k]` that boxes `[b, n, 5]` share with boxes `[b, k, 5]`. A box "
               "is a centre and a size, or with `trans` two corners, and then an angle in degrees.",
    .examples = "full(2, n, 5), full(2, 3, 5)",
    .body = rotated_areas,
    .deprecated = "",
});

}  // namespace anynpu::backend::detection
