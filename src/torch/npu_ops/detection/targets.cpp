#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include <algorithm>

#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/detection/boxes.h"

// Which anchors a detector is trained on.
namespace anynpu::backend::detection {
namespace {

void response_flags(Op& op, In boxes, Ints cells, Ints strides, int64_t anchors, Out y) {
  check_rows(op, boxes, 4);
  op.check(cells.size() == 2 && strides.size() == 2,
           "featmap_size and stride must have 2 elements, got ", cells.size(), " and ",
           strides.size());
  for (const int64_t side : cells) op.check_between("featmap_size", side, 1, 1 << 24);
  for (const int64_t stride : strides) op.check_between("stride", stride, 1, INT32_MAX);
  op.check_between("num_base_anchors", anchors, 1, INT32_MAX);
  Op::result(y, kUInt8, {Shape{cells[0], cells[1], anchors}.numel()});
  if (op.traces()) return;

  const Tensor centres = Centred(*boxes, 1).centre.nan_to_num_();
  const auto cell = [&](int axis) {
    const Tensor place = centres.select(1, axis).div(strides[axis], "floor");
    return place.nan_to_num_().clamp_(0, cells[1 - axis] - 1).to(at::kLong);
  };
  y = boxes->new_zeros({cells[0] * cells[1], anchors}, at::kByte)
          .index_fill_(0, cell(1) * cells[1] + cell(0), 1);
}

void assign_positive(Op& op, In assigned, In overlaps, In flags, In best, In best_truth,
                     In truth_best, In best_box, int64_t used, double positive, double least,
                     bool takes_ties, Out y) {
  op.check_rank(overlaps, 2);
  op.check_tensor(overlaps, kBoxDTypes);
  const Shape truths = overlaps.shape.before(1), boxes = overlaps.shape.from(1);
  const DTypes integers = {kInt32, kInt16, kInt8, kUInt8};
  for (const Arg* one : {&assigned, &best}) op.check_tensor(*one, kBoxDTypes, {boxes});
  op.check_tensor(flags, {kUInt8, kBool}, {boxes});
  op.check_tensor(best_truth, integers, {boxes});
  op.check_tensor(truth_best, kBoxDTypes, {truths});
  op.check_tensor(best_box, integers, {truths});
  op.check_between("num_gts", used, 0, INT32_MAX);
  Op::result(y, assigned.dtype, boxes);
  if (op.traces()) return;

  const Tensor responsible = flags->to(at::kBool);
  y = (best_truth->to(at::kFloat) + 1).where(responsible & (*best > positive), *assigned);
  used = std::min(used, overlaps->size(0));
  if (used == 0) return;
  // Each truth then claims its best boxes. The last claim stands.
  const Tensor wanted = truth_best->narrow(0, 0, used).unsqueeze(1);
  const c10::TensorOptions indices = best_box->options().dtype(at::kInt);
  const Tensor claims =
      takes_ties
          ? overlaps->narrow(0, 0, used) == wanted
          : checked_indices(op, best_box->narrow(0, 0, used).to(at::kInt), {.bound = boxes[0]},
                            "gt_argmax_overlaps must stay below {bound}, got {value}")
                    .unsqueeze(1) == at::arange(overlaps->size(1), indices);
  const Tensor claimant =
      ((claims & (wanted > least)) * at::arange(1, used + 1, indices).unsqueeze(1)).amax(0);
  y = claimant.where(responsible & (claimant > 0), *y);
}

// A number from 0 to below kPrime for each element: from the generator, or if there is a seed,
// from rounds of squaring that start at its place.
Tensor lots_for(const Tensor& flat, int64_t seed, int64_t seed2) {
  constexpr int64_t kPrime = INT32_MAX;
  const c10::TensorOptions integers = flat.options().dtype(at::kLong);
  if (seed == 0 && seed2 == 0) {
    return flat.new_empty_symint(flat.sym_sizes(), integers).random_(kPrime);
  }
  Tensor lots = at::arange(flat.sym_numel(), integers);
  for (const int64_t key : {seed, seed2, seed / kPrime, seed2 / kPrime}) {
    lots = (lots * 48271 + (key % kPrime + kPrime / 3)).remainder(kPrime);
    lots = (lots * lots).remainder(kPrime);
  }
  return lots;
}

void choose_at_random(Op& op, In x, int64_t count, int64_t seed, int64_t seed2, Out y, Out mask) {
  op.check_tensor(x, {kBool});
  op.check_rank(x, 1, 5);
  op.check_between("count", count, 1, INT32_MAX);

  const Tensor flat = x->flatten(), lots = lots_for(flat, seed, seed2).masked_fill(~flat, -1);
  auto [drawn, places] = at::cat({lots, lots.new_full({count}, -1)}).topk(count);
  mask = drawn >= 0;
  places = places * *mask;
  Tensors coordinates(x.rank());
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    const at::Scalar size = op.sym(max(x.shape[axis], 1));
    coordinates[axis] = places.remainder(size).unsqueeze(1);
    places = places.div(size, "floor");
  }
  y = at::cat(coordinates, 1).to(at::kInt);
}

}  // namespace

const Operator kResponseFlags({
    .schema = "npu_anchor_response_flags(Tensor self, int[2] featmap_size, int[2] stride, int "
              "num_base_anchors) -> Tensor",
    .summary = "1 for each anchor whose cell holds the centre of a box, or is nearest to it. "
               "`featmap_size` has the height first, and `stride` the step along x.",
    .examples = "full(n, 4) * 6, [4, 5], [2, 2], 2",
    .body = response_flags,
    .deprecated = "",
});

const Operator kAssignPositive({
    .schema =
        "npu_grid_assign_positive(Tensor self, Tensor overlaps, Tensor box_responsible_flags, "
        "Tensor max_overlaps, Tensor argmax_overlaps, Tensor gt_max_overlaps, Tensor "
        "gt_argmax_overlaps, int num_gts, float pos_iou_thr, float min_pos_iou, bool "
        "gt_max_assign_all) -> Tensor",
    .summary =
        "`self`, with a truth's number, from 1, for each responsible box that overlaps it "
        "by more than `pos_iou_thr`, or is its best and overlaps by more than `min_pos_iou`.",
    .examples = "full(n), full(3, n), (arange(n) >= 0).byte(), full(n), data(ints(3, n)), full(3), "
                "ints(n, 3), 3, 1.0, 0.0, False",
    .body = assign_positive,
    .deprecated = "",
});

const Operator kChooseAtRandom({
    .schema = "npu_random_choice_with_mask(Tensor x, int count=256, int seed=0, int seed2=0) -> "
              "(Tensor, Tensor)",
    .summary = "The coordinates of up to `count` true elements in random order, then zeros, and a "
               "mask of the former. Without a seed it draws from the device's generator.",
    .examples = "full(n, 4) > 0.8, 5, 1",
    .body = choose_at_random,
    .form = Form::kComposite,
    .deprecated = "",
});

}  // namespace anynpu::backend::detection
