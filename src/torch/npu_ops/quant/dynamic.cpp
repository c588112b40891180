#include "ops/quant/dynamic_quant.h"
#include "runtime/rule_table.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::quant {
namespace {

void dynamic_quant(Op& op, In input, In smooth_scales, In group_index, MaybeInt dst_type,
                   std::string_view mode, Out y, Out scale) {
  op.check_tensor(input, kFloats);
  op.check_rank(input, 2, Shape::kMaxRank);
  const bool int4 = op.check_dtype_named("dst_type", dst_type, kInt8, {kInt8, kInt4}) == kInt4;
  op.check_choice("quant_mode", mode, {"pertoken", "perchannel", "pertensor"});
  op.limit(rules::kDynamicQuantForm, input.dtype != kFloat32 && mode == "pertoken", "input is ",
           input.dtype, " and quant_mode is ", mode);
  if (mode == "pertoken") {
    return ops::quantize_rows(op, op.dense(input), op.dense(smooth_scales), op.dense(group_index),
                              int4, y, scale);
  }

  op.unsupported("group_index", group_index.present(), "unless quant_mode is pertoken");
  op.unsupported("an int4 dst_type", int4, "unless quant_mode is pertoken");
  const bool by_channel = mode == "perchannel";
  op.check_optional(smooth_scales, {input.dtype, kFloat32}, {{input.shape[by_channel ? -2 : -1]}});
  Op::result(y, kInt8, input.shape);
  Op::result(scale, kFloat32,
             by_channel ? input.shape.before(-2) + input.shape.from(-1) : Shape{1});
  if (op.traces()) return;

  Tensor rows = by_channel ? input->mT() : *input;
  if (smooth_scales.present()) rows = rows.mul(smooth_scales->to(at::kFloat));
  ops::Tensor values;
  ops::quantize_rows(op, op.dense("input", by_channel ? rows : rows.reshape({1, rows.numel()})), {},
                     {}, int4, values, scale);
  y = by_channel ? op.made(values).mT() : op.made(values);
}

}  // namespace

const Operator kDynamicQuant({
    .schema = "npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? "
              "group_index=None, int? dst_type=None, str quant_mode='pertoken', float "
              "dst_type_max=0.0) -> (Tensor, Tensor)",
    .summary = "`input * smooth_scales` as int8 or packed int4, and a float32 scale for each row. "
               "A row of zeros has the scale 0, and one with a NaN has NaN.",
    .examples = "half(n, 32)\nhalf(n, 32), smooth_scales=half(2, 32), group_index=tensor([n // 2, "
                "n]).int()\nhalf(n, 32), quant_mode='perchannel'",
    .body = dynamic_quant,
    .unsupported = "dst_type_max",
});

}  // namespace anynpu::backend::quant
