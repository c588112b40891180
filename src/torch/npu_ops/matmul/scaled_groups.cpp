#include "torch/npu_ops/matmul/scaled_groups.h"

#include <algorithm>

#include "torch/npu_ops/matmul/gpu_product.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::matmul {

ScaledGroups::ScaledGroups(Op& op, Given given) : given_(std::move(given)) {
  const auto& [x, weights, x_scale, scales, biases, list, list_type, along_k, names] = given_;
  op.check(!weights.empty() && scales.size() == weights.size(),
           "there must be a weight, and a scale for each, got ", weights.size(), " and ",
           scales.size());
  op.check(biases.empty() || biases.size() == weights.size(),
           "there must be a bias for each of the ", weights.size(), " weights, got ",
           biases.size());
  given_.biases.resize(weights.size(), Arg{{.name = "bias"}});
  op.check(!along_k || weights.size() == 1, "groups along K take one weight, got ", weights.size());
  op.check_rank(x, 2);
  for (In weight : weights) {
    op.check_tensor(weight, {weights[0].dtype});
    op.check_rank(weight, 2, weights.size() == 1 && !along_k ? 3 : 2);
  }
  op.check_rank(list, 1, 2);
  groups_ = along_k ? list.shape[0]
                    : (weights[0].rank() == 3 ? weights[0].shape[0] : Size(std::ssize(weights)));
  const bool pairs = list_type == GroupListType::kPairs;
  op.check_tensor(list, {kInt64}, {pairs ? Shape{groups_, 2} : Shape{groups_}});
  op.check(groups_ != 0, "group_list must not be empty");
  op.limit(rules::kMatmulSize, groups_ <= kMaxGroups, "there are ", groups_, " groups");
  limit_inner_axis(op, x);

  check_x(op);
  // A float32 holds eight float4 values.
  const DType weight_dtype =
      weights[0].dtype == kFloat32 ? kFloat4E2M1 : check_real_dtype(op, weights[0], names[1]);
  const bool integers = !coded_x_ && !is_float(x.dtype);
  op.unsupported("group_list_type 2", pairs && !integers, "with narrow floats");
  if (integers) op.check_dtype(names[1], weight_dtype, {weights[0].dtype});
  Size outputs = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Size own = integers ? check_integers(op, i) : check_codes(op, i, weight_dtype);
    op.check(i == 0 || own == outputs, "a single result needs the same N in each weight, got ",
             outputs, " and ", own);
    outputs = own;
    op.check_optional(biases[i], kFloats, {weights[i].shape.before(-2) + Shape{outputs}});
    op.unsupported(biases[i].name, along_k && biases[i].present(), "with groups along K");
  }
  const Size rows = coded_x_ ? coded_x_->breadth() : x.shape[0];
  shape_ = along_k ? Shape{groups_, rows, outputs} : Shape{rows, outputs};
}

void ScaledGroups::check_x(Op& op) {
  In x = given_.x, scale = given_.x_scale;
  const DType dtype = check_real_dtype(op, x, given_.dtype_names[0]);
  const DType scale_dtype = check_real_dtype(op, scale, given_.dtype_names[2]);
  if (!is_narrow_float(dtype) && !given_.along_k) {
    op.check_tensor(x, {kInt8, kInt32, kFloat16, kBFloat16});
    op.unsupported(scale.name, is_float(dtype) && scale.present(), "with float inputs");
    return op.check_optional(scale, {kFloat32}, {{x.shape[0]}});
  }
  Coded& side = coded_x_.emplace(op, Coded::Side::kLeft, x, dtype);
  x_scale_by_group_ = !given_.along_k && scale.present() && scale_dtype == kFloat32 &&
                      scale.shape[0] != side.breadth() &&
                      (scale.shape == Shape{groups_} || scale.shape == Shape{groups_, 1});
  if (!x_scale_by_group_) set_scale(op, side, scale, scale_dtype);
}

// Along K, float scales belong to groups, and multiply() applies them.
void ScaledGroups::set_scale(Op& op, Coded& side, In scale, DType dtype) const {
  if (!given_.along_k || !scale.present()) return side.set_scale(op, scale, dtype);
  if (dtype == kFloat8E8M0) return side.set_grouped_scale(op, scale, groups_);
  op.check_tensor(scale, {kFloat32}, {{groups_}, {groups_, 1}, {groups_, side.breadth()}});
}

Size ScaledGroups::check_codes(Op& op, size_t index, DType dtype) {
  In scale = given_.scales[index];
  Coded& side = coded_weights_.emplace_back(op, Coded::Side::kRight, given_.weights[index], dtype);
  const Size depth = coded_x_ ? coded_x_->depth() : given_.x.shape[1];
  op.check(side.depth() == depth, "each weight must be [K, N] with K = ", depth, ", got ",
           side.shape(), " values");
  const DType scale_dtype = check_real_dtype(op, scale, given_.dtype_names[3]);
  const bool by_group = scale.rank() == 1 && side.shape().rank() == 3;
  if (by_group) op.check_tensor(scale, {kFloat32, kBFloat16, kInt64}, {{groups_}});
  // An antiquant_scale has no argument for its dtype.
  if (!by_group) set_scale(op, side, scale, scale_dtype == kUInt8 ? kFloat8E8M0 : scale_dtype);
  return side.breadth();
}

Size ScaledGroups::check_integers(Op& op, size_t index) {
  In x = given_.x, weight = given_.weights[index], scale = given_.scales[index];
  op.check_tensor(weight, {x.dtype, kInt32});
  const Size depth = x.shape[1] * (x.dtype == kInt32 ? kInt4PerWord : 1);
  const Size outputs = check_weight(op, weight, depth);
  const Shape groups = weight.shape.before(-2);
  const bool by_run = weight.dtype == kInt32 && scale.rank() == weight.rank();
  const Size runs = by_run ? scale.shape[-2] : Size(1);
  op.check_dtype(scale.name, check_real_dtype(op, scale, given_.dtype_names[3]),
                 {kFloat32, kFloat16, kBFloat16, kInt64, kUInt64});
  op.check_shape(scale, groups + (by_run ? Shape{runs, outputs} : Shape{outputs}));
  op.check(runs != 0 && depth % runs == 0, "the ", runs, " groups of ", scale.name,
           " must divide K = ", depth);
  op.unsupported(given_.biases[index].name,
                 given_.biases[index].present() && weight.dtype == x.dtype,
                 "unless x is int8 and the weight int4");
  return outputs;
}

void ScaledGroups::add_integers(GroupedProduct& product) const {
  In x = given_.x;
  const bool int4 = given_.weights[0].dtype == kInt32;
  if (!int4) {
    product.x = {*x};
  } else {
    // Ascend multiplies int8 by x - 8, and leaves it to the caller's bias to make up for that.
    product.x = {x.dtype == kInt8 ? x->to(at::kFloat).sub_(8) : unpack_int4(*x).to(at::kFloat)};
  }
  for (size_t i = 0; i < given_.weights.size(); ++i) {
    In scale = given_.scales[i];
    Layer& layer = product.layers.emplace_back(Layer{*given_.weights[i], *given_.biases[i]});
    (int4 ? layer.antiquant_scale : layer.scale) =
        read_scale(scale.dtype == kUInt64 ? scale->view(at::kLong) : *scale).scale;
  }
}

void ScaledGroups::add_codes(Op& op, GroupedProduct& product, const Tensor& ends,
                             DType result) const {
  // With MX scales alone, nothing is left to do to the sums.
  const auto is_mx = [](const Coded& side) { return side.has_blocks() && side.fits_bfloat16(); };
  const bool narrow = result == kBFloat16 && !op.on_host() && !given_.biases[0].present() &&
                      std::ranges::all_of(coded_weights_, is_mx) &&
                      (coded_x_ ? is_mx(*coded_x_) : given_.x.dtype == kBFloat16);
  product.result = narrow ? kBFloat16 : kFloat32;
  const auto values = [&](const Coded& side) {
    const Tensor expanded = side.expand(op, product.result, given_.along_k ? ends : Tensor());
    const Tensor scale = side.outer_scale();
    return scale.defined() ? expanded.mul_(scale) : expanded;
  };
  product.x = {coded_x_ ? values(*coded_x_) : given_.x->to(to_scalar_type(product.result))};
  if (x_scale_by_group_) {
    const Tensor groups = group_of_rows(ends, product.x[0].size(0));
    product.x[0].mul_(given_.x_scale->reshape({-1, 1}).index_select(0, groups));
  }
  for (size_t i = 0; i < coded_weights_.size(); ++i) {
    const Tensor weight = values(coded_weights_[i]);
    if (In scale = given_.scales[i]; scale.rank() == 1 && weight.dim() == 3) {
      weight.mul_(read_scale(*scale).scale.view({-1, 1, 1}));
    }
    product.layers.push_back({weight, *given_.biases[i]});
  }
}

Tensor ScaledGroups::multiply_float8(Op& op, DType result) const {
  const auto is_plain = [](const Coded& side) {
    return side.dtype() == kFloat8E4M3 && !side.has_blocks();
  };
  if (given_.along_k || x_scale_by_group_ || !coded_x_ || !is_plain(*coded_x_) ||
      !is_plain(coded_weights_[0]) || given_.weights[0].rank() != 3 ||
      given_.scales[0].rank() == 1 || (result != kFloat16 && result != kBFloat16)) {
    return {};
  }
  const Tensor weight = given_.weights[0]->view(at::kFloat8_e4m3fn);
  const int64_t rows = shape_[0];
  if (!fits_gpu_product(op, rows, weight)) return {};
  const auto spread = [](const Tensor& scale, c10::IntArrayRef shape) {
    return scale.defined() ? scale.expand(shape) : scale;
  };
  const Tensor y = weight.new_empty(plain(shape_), to_scalar_type(result));
  gpu_product(
      op, {given_.x->view(at::kFloat8_e4m3fn)}, weight,
      group_ends(op, given_.group_list, given_.list_type, rows), y,
      with_factors(op, spread(coded_weights_[0].outer_scale(), {weight.size(0), 1, y.size(1)}),
                   spread(coded_x_->outer_scale(), {rows, 1}), *given_.biases[0]));
  return y;
}

Tensor ScaledGroups::multiply(Op& op, DType result) const {
  using Split = GroupedProduct::Split;
  GroupedProduct product{.split = given_.along_k ? Split::kAlongK : Split::kRows,
                         .group_count = groups_,
                         .group_list = given_.group_list,
                         .list_type = given_.list_type,
                         .single_result = true};
  In x_scale = given_.x_scale;
  if (has_integers()) {
    add_integers(product);
    Tensor y = multiply_groups(op, product)[0];
    return x_scale.present() ? y.mul_(x_scale->unsqueeze(1)) : y;
  }
  if (Tensor y = multiply_float8(op, result); y.defined()) return y;
  const bool needs_ends = given_.along_k || x_scale_by_group_;
  const Tensor ends = needs_ends ? group_ends(op, given_.group_list, given_.list_type,
                                              given_.along_k ? coded_x_->depth() : shape_[0])
                                 : Tensor();
  add_codes(op, product, ends, result);
  Tensor y = multiply_groups(op, product)[0];
  if (!given_.along_k || y.numel() == 0) return y;
  if (x_scale.dtype == kFloat32) y.mul_(x_scale->reshape({groups_, -1, 1}));
  if (In scale = given_.scales[0]; scale.dtype == kFloat32)
    y.mul_(scale->reshape({groups_, 1, -1}));
  return y;
}

}  // namespace anynpu::backend::matmul
