#pragma once

#include "ops/quant/block_quant.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/npu_ops/core/op.h"

// What the plans of quantisers and quantised products have in common.
namespace anynpu::backend {

inline constexpr DTypes kMxElements = {kFloat8E4M3, kFloat8E5M2, kFloat4E2M1, kFloat4E1M2};
inline constexpr DTypes kByteCodes = {kInt8, kFloat8E4M3, kFloat8E5M2, kHiFloat8};
inline constexpr DTypes kByteCodesAndInt4 = {kInt8, kInt4, kFloat8E4M3, kFloat8E5M2, kHiFloat8};
inline constexpr Families kBefore950 = kAllFamilies & ~k950;

// A float of 8 bits or fewer.
inline bool is_narrow_float(DType dtype) {
  return dtype == kFloat8E4M3 || dtype == kFloat8E5M2 || dtype == kHiFloat8 ||
         ops::is_float4(dtype);
}

// A limit that the operator's manual states for these chips. The parts say what is taken.
template <class... Parts>
void limit_form(const Op& op, Families chips, bool holds, const Parts&... parts) {
  op.limit(rules::kQuantForm, holds || (settings().chip.family & chips) == 0, parts...);
}
// An absent tensor passes.
void limit_dtype(const Op& op, Families chips, In tensor, DTypes dtypes,
                 std::string_view when = {});
void limit_not_empty(const Op& op, In tensor);
void limit_narrow_float(const Op& op, std::string_view argument, DType dtype);

// The dtype to quantise to, from the argument of this name.
DType check_code_dtype(const Op& op, std::string_view argument, DType fallback, DTypes allowed);
// What a block's largest size becomes, from `dst_type_max`.
float check_target(const Op& op, DType dtype);
// `round_mode`, for a dtype of one byte. Each has its own rounding.
void check_byte_rounding(const Op& op, DType dtype);
// From whichever of `dst_type`, `round_mode` and `scale_alg` the operator has.
ops::MxFormat check_mx_format(const Op& op);
ops::MxFormat check_mx_format(const Op& op, DType dtype);
ops::MxFormat mx_format_of(DType dtype);

// Declares the codes of values of this shape, for convert_to_codes().
void declare_codes(const Op& op, Out y, const Shape& values, DType dtype);
// As convert(), but also to the narrow floats, which saturate too.
Tensor convert_to_codes(Op& op, const Tensor& values, DType dtype);

// The float32 values of narrow floats. Two float4 values of the last axis share a byte.
Tensor decode(Op& op, const Tensor& codes, DType dtype);

// A dtype that PyTorch can copy, for one that takes a byte.
inline Tensor as_bytes(const Tensor& codes) { return codes.view(at::kByte); }

}  // namespace anynpu::backend
