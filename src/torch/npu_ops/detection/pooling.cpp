#include <cmath>

#include "ops/detection/regions.h"
#include "torch/npu_ops/detection/boxes.h"

namespace anynpu::backend::detection {
namespace {

using ops::detection::PsRoiPool;
using ops::detection::Regions;
using ops::detection::RoiAlign;

void check_features(const Op& op, const Shape& features, double scale) {
  op.check(features.rank() == 4 && features[2] != 0 && features[3] != 0,
           "the features must be [N, C, H, W] with a pixel, got ", features);
  op.check(scale > 0 && std::isfinite(scale), "spatial_scale must be positive, got ", scale);
}

Regions regions_in(Op& op, const Tensor& rows, const Shape& features, double scale) {
  return {rows.numel() / 5,
          floats(op, rows),
          static_cast<float>(scale),
          features[0],
          features[1],
          features[2],
          features[3],
          op.reporter("rois must name one of the {bound} images, got {value}"),
          op.reporter("the scaled corners of region {value} must stay below {bound}")};
}

// Where a kernel writes the declared result, in float32.
float* make_room(Op& op, Out y, bool zeroed) {
  ops::Tensor values;
  op.output(values, kFloat32, y.shape);
  y = op.made(values);
  if (zeroed) y->zero_();
  return values.as<float>();
}

// Returns the shape of the bins.
Shape check_align(const Op& op, const Shape& features, In rois, double scale,
                  const RoiAlign& kernel) {
  check_features(op, features, scale);
  op.check_between("pooled_height", kernel.bin_rows, 1, INT32_MAX);
  op.check_between("pooled_width", kernel.bin_columns, 1, INT32_MAX);
  op.check_between("sample_num", kernel.samples, 0, 256);
  op.check_between("roi_end_mode", kernel.end_mode, 0, 3);
  op.unsupported("roi_end_mode", kernel.end_mode == 2, "with the value 2, which no manual defines");
  return {check_rows(op, rois, 5), features[1], kernel.bin_rows, kernel.bin_columns};
}

void roi_align(Op& op, In x, In rois, double scale, int64_t rows, int64_t columns, int64_t samples,
               int64_t end_mode, Out y) {
  op.check_tensor(x, kBoxDTypes);
  RoiAlign kernel{
      .bin_rows = rows, .bin_columns = columns, .samples = samples, .end_mode = end_mode};
  Op::result(y, x.dtype, check_align(op, x.shape, rois, scale, kernel));
  if (op.traces()) return;
  kernel.count = y.numel();
  kernel.regions = regions_in(op, *rois, x.shape, scale);
  kernel.x = floats(op, *x);
  kernel.y = make_room(op, y, /*zeroed=*/false);
  op.launch(kernel);
}

void roi_align_grad(Op& op, In grad, In rois, Sizes sizes, int64_t columns, int64_t rows,
                    double scale, int64_t samples, MaybeInt end_mode, Out dx) {
  const Shape features(sizes);
  RoiAlign kernel{.backward = true,
                  .bin_rows = rows,
                  .bin_columns = columns,
                  .samples = samples,
                  .end_mode = end_mode.value_or(1)};
  op.check_tensor(grad, kBoxDTypes, {check_align(op, features, rois, scale, kernel)});
  Op::result(dx, grad.dtype, features);
  if (op.traces()) return;
  kernel.count = features.before(3).numel();
  kernel.regions = regions_in(op, *rois, features, scale);
  kernel.x = floats(op, *grad);
  kernel.y = make_room(op, dx, /*zeroed=*/true);
  op.launch(kernel);
}

// Returns the shape of the bins.
Shape check_groups(const Op& op, In rois, int64_t group, int64_t depth) {
  op.check_rank(rois, 3);
  op.check_tensor(rois, kBoxDTypes, {rois.shape.with_size(1, 5)});
  op.check_between("group_size", group, 1, 127);
  op.check_between("output_dim", depth, 1, INT32_MAX);
  return {rois.shape[0] * rois.shape[2], depth, group, group};
}

void ps_roi_pool(Op& op, In x, In rois, double scale, int64_t group, int64_t depth, Out y) {
  Op::result(y, x.dtype, check_groups(op, rois, group, depth));
  check_features(op, x.shape, scale);
  op.check_tensor(x, kBoxDTypes, {Shape{rois.shape[0], depth * group * group} + x.shape.from(2)});
  if (op.traces()) return;
  op.launch(PsRoiPool{y.numel(), false, regions_in(op, rois->mT(), x.shape, scale), group,
                      floats(op, *x), make_room(op, y, /*zeroed=*/false)});
}

void ps_roi_pool_grad(Op& op, In grad, In rois, double scale, int64_t group, int64_t depth,
                      Sizes plane, Out dx) {
  op.check_tensor(grad, kBoxDTypes, {check_groups(op, rois, group, depth)});
  const Shape planes{rois.shape[0], depth * group * group};
  Op::result(dx, grad.dtype, planes + Shape(plane));
  check_features(op, dx.shape, scale);
  if (op.traces()) return;
  op.launch(PsRoiPool{planes.numel(), true, regions_in(op, rois->mT(), dx.shape, scale), group,
                      floats(op, *grad), make_room(op, dx, /*zeroed=*/true)});
}

}  // namespace

const Operator kRoiAlign({
    .schema = "npu_roi_align(Tensor self, Tensor rois, float spatial_scale, int pooled_height, int "
              "pooled_width, int sample_num, int roi_end_mode) -> Tensor",
    .summary = "RoIAlign. A row of `rois` is an image and two corners. `sample_num` is up to 256, "
               "or 0 for a sample to each pixel. `roi_end_mode` 0 is torchvision's "
               "`aligned=False`, 1 adds one to the far corner, and 3 is `aligned=True`. "
               "`torch_npu.contrib.module.ROIAlign` has the gradient.",
    .examples = "full(2, 2, 5, 6), full(n, 5) * tensor([1, 1, 1, 4, 4]), 0.5, 2, 3, 2, 0",
    .body = roi_align,
});

const Operator kRoiAlignGrad({
    .schema =
        "npu_roi_alignbk(Tensor self, Tensor rois, int[] xdiff_shape, int pooled_width, int "
        "pooled_height, float spatial_scale, int sample_num, int? roi_end_mode=None) -> Tensor",
    .summary = "The gradient of the features. The width comes first, and `roi_end_mode` is 1 by "
               "default.",
    .examples =
        "full(n, 2, 2, 3), full(n, 5) * tensor([1, 1, 1, 4, 4]), [2, 2, 5, 6], 3, 2, 0.5, 2",
    .body = roi_align_grad,
});

const Operator kPsRoiPoolGrad({
    .schema = "npu_ps_roi_pooling_backward(Tensor output_grad, Tensor rois, float spatial_scale, "
              "int group_size, int output_dim, SymInt[] input_size) -> Tensor",
    .summary = "The gradient of the features, whose height and width are `input_size`.",
    .examples =
        "full(2 * n, 2, 2, 2), full(2, 5, n) * tensor([[1, 1, 1, 4, 4]]).T, 0.5, 2, 2, [4, 5]",
    .body = ps_roi_pool_grad,
});

const Operator kPsRoiPool({
    .schema = "npu_ps_roi_pooling(Tensor self, Tensor rois, float spatial_scale, int group_size, "
              "int output_dim) -> Tensor",
    .summary = "R-FCN's position-sensitive pooling. `rois` is `[batch, 5, n]`: an image and two "
               "corners, which are rounded and included.",
    .examples = "full(2, 8, 4, 5), full(2, 5, n) * tensor([[1, 1, 1, 4, 4]]).T, 0.5, 2, 2",
    .body = ps_roi_pool,
    .gradient = {.inputs = "self",
                 .saves = "self.shape rois",
                 .formula =
                     [](const Saved& s) {
                       const std::vector<c10::SymInt> shape = s.shape("self");
                       return kPsRoiPoolGrad({s.grad(), s["rois"], s["spatial_scale"],
                                              s["group_size"], s["output_dim"],
                                              std::vector{shape[2], shape[3]}});
                     }},
    .deprecated = "",
});

}  // namespace anynpu::backend::detection
