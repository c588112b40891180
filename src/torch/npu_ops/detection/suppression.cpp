#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <cmath>

#include "ops/detection/overlap.h"
#include "torch/npu_ops/detection/boxes.h"

namespace anynpu::backend::detection {
namespace {

using ops::detection::Suppress;

// Of the candidates among boxes [..., n, width], best first, up to `most` in each group.
Tensor survivors(Op& op, const Tensor& boxes, const Tensor& candidates, const Tensor& threshold,
                 int64_t most) {
  if (candidates.numel() == 0) return candidates;
  const int64_t size = candidates.size(-1), groups = candidates.numel() / size;
  ops::Tensor alive, room;
  op.output(alive, kBool, {groups, size});
  op.output(room, kInt64, {groups});
  op.made(room).fill_(most);
  Tensor result = op.made(alive).view(candidates.sizes()).copy_(candidates);
  Suppress kernel{.size = size,
                  .width = boxes.size(-1),
                  .boxes = floats(op, boxes),
                  .threshold = floats(op, threshold),
                  .alive = alive.as<bool>(),
                  .room = room.as<int64_t>()};
  for (; kernel.begin < size; kernel.begin = kernel.end) {
    kernel.end = std::min(kernel.begin + Suppress::kBlock, size);
    for (const bool settles : {true, false}) {
      kernel.settles = settles;
      kernel.count = settles ? groups : groups * (size - kernel.end);
      op.launch(kernel);
    }
  }
  return result;
}

Tensor threshold_like(In tensor, double value) { return tensor->new_full({}, value, at::kFloat); }

// Along the last axis. Equal values keep their order.
std::tuple<Tensor, Tensor> best_first(const Tensor& values) {
  return values.sort(/*stable=*/std::optional(true), /*dim=*/-1, /*descending=*/true);
}

// Cuts the last axis to that size, or pads it with zeros.
Tensor with_length(const Tensor& tensor, int64_t length) {
  if (length <= tensor.size(-1)) return tensor.narrow(-1, 0, length);
  return at::constant_pad_nd(tensor, {0, length - tensor.size(-1)});
}

// The indices of the survivors and then zeros, and how many survive.
std::tuple<Tensor, Tensor> select_boxes(Op& op, const Tensor& boxes, In scores,
                                        const Tensor& overlap, const Tensor& least, int64_t most) {
  const auto [sorted, order] = best_first(scores->to(at::kFloat));
  const Tensor alive = survivors(op, boxes.index_select(0, order), sorted > least, overlap, most);
  const auto [kept, places] = best_first(alive.to(at::kInt));
  return {order.index_select(0, places) * kept, kept.sum()};
}

void nms_v4(Op& op, In boxes, In scores, const at::Scalar& max_output_size, In overlap, In least,
            Out indices, Out count) {
  op.check_tensor(scores, kBoxDTypes, {{check_rows(op, boxes, 4)}});
  for (const Arg* one : {&overlap, &least}) op.check_tensor(*one, kBoxDTypes, {Shape(), {1}});
  const int64_t most = max_output_size.toLong();
  op.check_between("max_output_size", most, 0, INT32_MAX);
  Op::result(indices, kInt32, {most});
  Op::result(count, kInt32, Shape());
  if (op.traces()) return;
  std::tie(indices, count) =
      select_boxes(op, *boxes, scores, *overlap, least->to(at::kFloat), most);
  indices = with_length(indices->to(at::kInt), most);
}

void nms_rotated(Op& op, In boxes, In scores, double overlap, double least, int64_t most,
                 int64_t mode, Out indices, Out count) {
  op.check_tensor(scores, kBoxDTypes, {{check_rows(op, boxes, 5)}});
  op.check_between("max_output_size", most, -1, INT32_MAX);
  op.check_between("mode", mode, 0, 1);
  Op::result(count, kInt32, {1});
  if (op.traces()) {
    Op::result(indices, kInt32, {op.unknown(boxes, /*is_size=*/true)});
    return;
  }

  Tensor centred = *boxes;
  if (mode == 1) {
    const Centred parts(*boxes, 1);
    centred = at::cat({parts.centre, parts.size, -parts.rest}, 1);
  }
  std::tie(indices, count) =
      select_boxes(op, centred, scores, threshold_like(boxes, overlap),
                   threshold_like(boxes, least), most < 0 ? INT64_MAX : most);
  // Ascend waits here too.
  Op::result(indices, kInt32, {count->item<int64_t>()});
  indices = indices->narrow(0, 0, indices.shape[0]);
}

void nms_with_mask(Op& op, In input, const at::Scalar& overlap, Out boxes, Out indices, Out mask) {
  op.check_rank(input, 2);
  const Size count = input.shape[0];
  op.check_tensor(input, kBoxDTypes, {{count, 5}, {count, 8}});
  Op::result(boxes, input.dtype, {count, 5});
  Op::result(indices, kInt32, {count});
  Op::result(mask, kUInt8, {count});
  if (op.traces()) return;
  // Nothing published says whether Ascend sorts the rows, which only matters if they are unsorted.
  op.launch(ops::detection::CheckDescending{
      count, floats(op, input->select(1, 4)),
      op.reporter("the rows must be sorted by descending score, but row {value} of {bound} scores "
                  "above the one before")});
  boxes = input->narrow(1, 0, 5);
  indices = at::arange(input->size(0), input->options().dtype(at::kInt));
  mask = survivors(op, input->narrow(1, 0, 4), input->new_ones({count}, at::kBool),
                   threshold_like(input, overlap.toDouble()), count);
}

void batch_nms(Op& op, In self, In given, double least, double overlap, int64_t per_class,
               int64_t total, Out boxes, Out scores, Out classes, Out counts) {
  op.check_rank(given, 3);
  const Shape anchors = given.shape.before(2);
  op.check_tensor(given, kBoxDTypes);
  op.check_tensor(self, kBoxDTypes, {anchors + Shape{1, 4}, given.shape + Shape{4}});
  op.check(!self.shape.empty() && !given.shape.empty(), "self and scores must not be empty, got ",
           self, " and ", given);
  op.check_between("max_size_per_class", per_class, 1, INT32_MAX);
  op.check_between("max_total_size", total, 1, INT32_MAX);
  Op::result(boxes, self.dtype, {anchors[0], total, 4});
  for (Output* one : {&scores, &classes}) Op::result(*one, self.dtype, {anchors[0], total});
  Op::result(counts, kInt32, {anchors[0]});
  if (op.traces()) return;

  // Each class of each image is a group.
  const auto [sorted, order] = best_first(given->to(at::kFloat).mT());
  const Tensor ranked =
      self->transpose(1, 2).take_along_dim(order.unsqueeze(3), 2);  // [b, classes, n, 4]
  const Tensor alive = survivors(op, ranked, sorted > least, threshold_like(self, overlap),
                                 std::min(per_class, total));
  const auto [merged, all] = best_first(sorted.masked_fill(~alive, -INFINITY).flatten(1));
  const Tensor places = all.slice(1, 0, total), spare = ~alive.flatten(1).gather(1, places);
  const Tensor chosen = ranked.flatten(1, 2).take_along_dim(places.unsqueeze(2), 1);
  boxes = with_length(chosen.masked_fill_(spare.unsqueeze(2), 0).mT(), total).mT();
  scores = with_length(merged.slice(1, 0, total).masked_fill(spare, 0), total);
  classes = with_length(places.div(given->size(1), "floor").masked_fill_(spare, 0), total);
  counts = (~spare).sum(1);
}

}  // namespace

const Operator kNmsV4({
    .schema =
        "npu_nms_v4(Tensor self, Tensor scores, Scalar max_output_size, Tensor iou_threshold, "
        "Tensor scores_threshold, bool pad_to_max_output_size=False) -> (Tensor, Tensor)",
    .summary = "Greedy non-maximum suppression of the boxes that score above `scores_threshold`. "
               "The survivors' indices, best first, and their number. As upstream, there are "
               "always `max_output_size` indices; the spare ones are 0.",
    .examples = "full(n, 4), full(n), 4, tensor(0.5), tensor(0.6)",
    .body = nms_v4,
    .hints = "pad_to_max_output_size",
    .deprecated = "",
});

const Operator kNmsRotated({
    .schema = "npu_nms_rotated(Tensor self, Tensor scores, float iou_threshold, float "
              "scores_threshold=0, int max_output_size=-1, int mode=0) -> (Tensor, Tensor)",
    .summary = "As `npu_nms_v4` without padding, so it waits for the stream. A box is a centre, a "
               "size and an angle in degrees, or in mode 1 two corners and the opposite angle.",
    .examples = "full(n, 5), full(n), 0.3",
    .body = nms_rotated,
    .deprecated = "",
});

const Operator kNmsWithMask({
    .schema = "npu_nms_with_mask(Tensor input, Scalar iou_threshold) -> (Tensor, Tensor, Tensor)",
    .summary = "Non-maximum suppression of rows of two corners and a score, which must be sorted, "
               "best first. Their first five columns, their indices, and 1 for each survivor.",
    .examples = "(full(n, 8) + tensor([0, 0, 9, 9] * 2)) * tensor([1, 1, 1, 1, 0, 1, 1, 1]), 0.5",
    .body = nms_with_mask,
    .deprecated = "",
});

const Operator kBatchNms({
    .schema =
        "npu_batch_nms(Tensor self, Tensor scores, float score_threshold, float "
        "iou_threshold, int max_size_per_class, int max_total_size, bool "
        "change_coordinate_frame=False, bool transpose_box=False) -> (Tensor, Tensor, Tensor, "
        "Tensor)",
    .summary = "Non-maximum suppression in each class of each image. The best survivors' boxes, "
               "scores and classes, padded with zeros, and their number in each image.",
    .examples = "full(n, 5, 1, 4), full(n, 5, 2), 0.6, 0.5, 3, 6",
    .body = batch_nms,
    .unsupported = "change_coordinate_frame transpose_box",
    .deprecated = "",
});

}  // namespace anynpu::backend::detection
