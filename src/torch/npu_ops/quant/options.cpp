#include "torch/npu_ops/quant/options.h"

#include <algorithm>

#include "torch/npu_ops/quant/arithmetic.h"

namespace anynpu::backend {

void limit_dtype(const Op& op, Families chips, In tensor, DTypes dtypes, std::string_view when) {
  if (!tensor.present() || std::ranges::count(dtypes, tensor.dtype) > 0) {
    return limit_form(op, chips, true);
  }
  std::string names;
  for (const DType dtype : dtypes) names += concat(names.empty() ? "" : " or ", dtype);
  limit_form(op, chips, false, tensor.name, " should be ", names, when.empty() ? "" : " ", when,
             ", got ", tensor.dtype);
}

void limit_not_empty(const Op& op, In tensor) {
  limit_form(op, kAllFamilies, op.traces() || !tensor.shape.empty(), tensor.name,
             " should not be empty, got shape ", tensor.shape);
}

void limit_narrow_float(const Op& op, std::string_view argument, DType dtype) {
  op.limit(rules::kQuantDtype, !is_narrow_float(dtype), argument, " is ", dtype);
}

DType check_code_dtype(const Op& op, std::string_view argument, DType fallback, DTypes allowed) {
  const DType dtype = op.check_dtype_named(argument, op.arguments()[argument].toOptional<int64_t>(),
                                           fallback, allowed);
  limit_narrow_float(op, argument, dtype);
  return dtype;
}

float check_target(const Op& op, DType dtype) {
  const float largest = ops::Codec::of(dtype).largest;
  const double wanted = op.arguments()["dst_type_max"].toDouble();
  op.unsupported("dst_type_max", wanted != 0 && dtype != kHiFloat8, "unless dst_type is hifloat8");
  op.check(wanted >= 0 && wanted <= largest, "dst_type_max must be from 0 to ", largest, ", got ",
           wanted);
  const auto target = static_cast<float>(wanted);
  return target != 0 ? target : largest;
}

void check_byte_rounding(const Op& op, DType dtype) {
  const std::string_view mode = op.arguments()["round_mode"].toStringView();
  op.unsupported("round_mode", mode == "hybrid", "with the value hybrid");
  op.check_choice("round_mode", mode, {dtype == kHiFloat8 ? "round" : "rint"});
}

ops::MxFormat mx_format_of(DType dtype) {
  const auto codec = ops::Codec::of(dtype);
  return {codec, ops::MxRule::rounding_down(codec.largest)};
}

ops::MxFormat check_mx_format(const Op& op) {
  const MaybeInt number = op.arguments()["dst_type"].toOptional<int64_t>();
  return check_mx_format(op, op.check_dtype_named("dst_type", number, kFloat4E2M1, kMxElements));
}

ops::MxFormat check_mx_format(const Op& op, DType dtype) {
  const Arguments& given = op.arguments();
  ops::MxFormat format = mx_format_of(dtype);
  const std::string_view mode =
      given.given("round_mode") ? given["round_mode"].toStringView() : "rint";
  format.codec.rounding =
      static_cast<ops::Rounding>(op.check_choice("round_mode", mode, {"rint", "round", "floor"}));
  limit_form(op, kAllFamilies, mode == "rint" || ops::is_float4(dtype),
             "round_mode should be rint for ", dtype, ", got ", mode);
  const int64_t algorithm = given["scale_alg"].toOptional<int64_t>().value_or(0);
  op.check_between("scale_alg", algorithm, 0, 2);
  op.unsupported("scale_alg", algorithm == 2, "with the value 2, whose formula is not published");
  limit_form(op, kAllFamilies, algorithm == 0 || !ops::is_float4(dtype), "scale_alg 1 is not for ",
             dtype);
  if (algorithm == 1) format.rule = ops::MxRule::rounding_up(format.codec.largest);
  return format;
}

void declare_codes(const Op& op, Out y, const Shape& values, DType dtype) {
  Op::result(y, ops::holder_of(dtype), ops::shape_of_codes(op, values, dtype));
}

Tensor convert_to_codes(Op& op, const Tensor& values, DType dtype) {
  if (!is_narrow_float(dtype)) return convert(values, dtype);
  ops::Tensor codes;
  ops::encode_tensor(op, op.dense("the values", values), {}, ops::Codec::of(dtype), codes);
  return op.made(codes);
}

Tensor decode(Op& op, const Tensor& codes, DType dtype) {
  const ops::Tensor bytes = op.dense("the codes", as_bytes(codes));
  ops::Tensor values;
  op.output(values, kFloat32,
            ops::is_float4(dtype) ? bytes.shape.with_size(-1, 2 * bytes.shape[-1]) : bytes.shape);
  if (!values.shape.empty()) {
    // Rows of the last axis give threads their shares.
    const int64_t columns = values.rank() > 0 ? int64_t{values.shape[-1]} : 1,
                  rows = values.numel() / columns;
    op.launch(ops::Dequantize{
        .blocks = {.rows = rows, .columns = columns, .height = rows, .width = columns},
        .codec = ops::Codec::of(dtype),
        .codes = bytes.as<uint8_t>(),
        .y = values.data});
  }
  return op.made(values);
}

}  // namespace anynpu::backend
