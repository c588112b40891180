#include "torch/npu_ops/collective/local_product.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#include "torch/npu_ops/collective/group.h"

namespace anynpu::backend::collective {
namespace {

bool has_group_sizes(const Arguments& given) {
  const c10::IValue& sizes = given["group_sizes"];
  return !sizes.isNone() && std::ranges::any_of(sizes.toIntVector(), std::identity());
}

// Whether a `<name>_dtype` argument says more than the tensor does.
bool is_renamed(const Arguments& given, std::string_view name, const Arg& tensor) {
  const c10::IValue& number = given[concat(name, "_dtype")];
  return !number.isNone() && dtype_named(number.toInt()) != tensor.dtype;
}

}  // namespace

LocalProduct::LocalProduct(Op& op, const Names& names, int most_axes)
    : op_(op),
      names_(names),
      x1_(op.tensor(names.x1)),
      x2_(op.tensor("x2")),
      bias_(op.tensor("bias")),
      x1_scale_(op.tensor(names.x1_scale)),
      x2_scale_(op.tensor(names.x2_scale)),
      antiquant_scale_(op.tensor("antiquant_scale")),
      antiquant_offset_(op.tensor("antiquant_offset")) {
  op.check_tensor(x1_, {kFloat16, kBFloat16, kInt8, kUInt8, kFloat8E4M3, kFloat8E5M2});
  op.check_rank(x1_, 2, most_axes);
  op.check_rank(x2_, 2);
  op.check_shape(x2_, {x1_.shape[-1], columns()});
  check_comm_mode(op);
  has_quantized_input() ? check_quantized() : check_floats();
}

bool LocalProduct::has_small_floats() const {
  return (x1_.dtype != kInt8 && has_quantized_input()) || is_renamed(op_.arguments(), "x1", x1_) ||
         is_renamed(op_.arguments(), "x2", x2_);
}

void LocalProduct::check_floats() const {
  const Arguments& given = op_.arguments();
  for (const Arg* scale : {&x1_scale_, &x2_scale_}) {
    op_.check(!scale->present(), scale->name, " must be None unless ", x1_.name, " is quantised");
  }
  op_.no_effect("group_sizes", has_group_sizes(given), "unless both matrices are quantised");
  op_.unsupported("x1_dtype", is_renamed(given, "x1", x1_), "for floats of another dtype");
  op_.check_optional(bias_, {x1_.dtype}, {{columns()}});
  const int64_t run = given["antiquant_group_size"].toOptional<int64_t>().value_or(0);
  if (!antiquant_scale_.present()) {
    op_.check_tensor(x2_, {x1_.dtype});
    op_.unsupported("x2_dtype", is_renamed(given, "x2", x2_), "for floats of another dtype");
    op_.check(!antiquant_offset_.present(), "antiquant_offset needs antiquant_scale");
    op_.no_effect("antiquant_group_size", run != 0, "without antiquant_scale");
    return;
  }
  op_.check(!is_float(x2_.dtype), "antiquant_scale must be None unless x2 is quantised");
  if (x2_.dtype != kInt8) op_.check_chip(k950);
  op_.check_tensor(x2_, {kInt8, kUInt8, kFloat8E4M3, kFloat8E5M2});
  const Size k = x2_.shape[0], n = columns();
  op_.check(run == 0 || (run > 0 && run % 32 == 0 && run < k),
            "antiquant_group_size must be 0 or a multiple of 32 below K = ", k, ", got ", run);
  if (run == 0) {
    op_.check_tensor(antiquant_scale_, {x1_.dtype}, {{1}, {n}, {1, n}});
  } else {
    op_.check_tensor(antiquant_scale_, {x1_.dtype}, {{(k + run - 1) / run, n}});
  }
  op_.check_optional(antiquant_offset_, {x1_.dtype}, {antiquant_scale_.shape});
}

void LocalProduct::check_quantized() const {
  for (const Arg* each : {&antiquant_scale_, &antiquant_offset_}) {
    op_.check(!each->present(), each->name, " must be None if ", x1_.name, " is quantised");
  }
  op_.no_effect("antiquant_group_size", "without antiquant_scale");
  op_.check(x2_scale_.present(), names_.x2_scale, " is needed if ", x1_.name, " is ", x1_.dtype);
  if (has_small_floats()) {
    op_.check_chip(k950);
    op_.check_tensor(x2_, {kInt8, kUInt8, kFloat8E4M3, kFloat8E5M2});
    op_.check_optional(bias_, kFloats, {{columns()}});
    return;
  }
  const Size m = x1_.shape.before(-1).numel(), n = columns();
  op_.check_tensor(x2_, {kInt8});
  op_.unsupported("group_sizes", has_group_sizes(op_.arguments()), "with int8");
  op_.check_tensor(x2_scale_, {kFloat32, kBFloat16, kInt64, kUInt64}, {{1}, {n}, {1, n}});
  op_.check_optional(x1_scale_, {kFloat32}, {{m}, {m, 1}});
  op_.check_optional(bias_, {kInt32}, {{n}});
}

DType LocalProduct::check_result(std::string_view argument, DType fallback) const {
  const MaybeInt number = op_.arguments()[argument].toOptional<int64_t>();
  if (!has_quantized_input()) {
    op_.check(!number || dtype_named(*number) == x1_.dtype, argument,
              " must be the same as input dtype, ", x1_.dtype, ", unless that is quantised");
    return x1_.dtype;
  }
  op_.check(number || (fallback != kUndefined && !has_small_floats()), argument, " is needed if ",
            x1_.name, " is ", x1_.dtype);
  if (has_small_floats()) return op_.check_dtype_named(argument, number, fallback, kFloats);
  return op_.check_dtype_named(argument, number, fallback, kHalves);
}

Tensor LocalProduct::of(const Tensor& rows, const Tensor& scales, DType result) const {
  const Arguments& given = op_.arguments();
  const auto renamed = [&](std::string_view name, const Arg& tensor) {
    return is_renamed(given, name, tensor) ? given[concat(name, "_dtype")] : c10::IValue();
  };
  if (antiquant_scale_.present()) {
    const bool widens = bias_.dtype == kBFloat16;
    return call_operator("npu_weight_quant_batchmatmul",
                         {{"x", rows},
                          {"weight", *x2_},
                          {"antiquant_scale", *antiquant_scale_},
                          {"antiquant_offset", *antiquant_offset_},
                          {"bias", widens ? bias_->to(at::kFloat) : *bias_},
                          {"antiquant_group_size", given["antiquant_group_size"]},
                          {"weight_dtype", renamed("x2", x2_)}})[0];
  }
  if (!has_quantized_input()) {
    return bias_.present() ? at::addmm(*bias_, rows, *x2_) : at::mm(rows, *x2_);
  }

  // Scales for blocks keep their axes. Those for rows or columns have only one.
  const bool by_block = has_group_sizes(given);
  const auto shaped = [&](const Tensor& scale) {
    const bool is_line = scale.defined() && !by_block && scale.dim() == 2 &&
                         (scale.size(0) == 1 || scale.size(1) == 1);
    const Tensor line = is_line ? scale.flatten() : scale;
    return line.defined() && line.scalar_type() == at::kUInt64 ? line.view(at::kLong) : line;
  };
  return call_operator("npu_quant_matmul",
                       {{"x1", rows},
                        {"x2", *x2_},
                        {"scale", shaped(*x2_scale_)},
                        {"pertoken_scale", shaped(scales)},
                        {"bias", *bias_},
                        {"output_dtype", static_cast<int64_t>(to_scalar_type(result))},
                        {"x1_dtype", renamed("x1", x1_)},
                        {"x2_dtype", renamed("x2", x2_)},
                        {"pertoken_scale_dtype", renamed(names_.x1_scale, x1_scale_)},
                        {"scale_dtype", renamed(names_.x2_scale, x2_scale_)},
                        {"group_sizes", by_block ? given["group_sizes"] : c10::IValue()}})[0];
}

}  // namespace anynpu::backend::collective
