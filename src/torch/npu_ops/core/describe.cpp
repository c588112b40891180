#include "torch/npu_ops/core/describe.h"

#include <array>
#include <utility>

#include "runtime/error.h"

namespace anynpu::backend {
namespace {

constexpr auto kDTypes = std::to_array<std::pair<c10::ScalarType, DType>>({
    {at::kBFloat16, kBFloat16},
    {at::kFloat, kFloat32},
    {at::kInt, kInt32},
    {at::kHalf, kFloat16},
    {at::kLong, kInt64},
    {at::kChar, kInt8},
    {at::kBool, kBool},
    {at::kByte, kUInt8},
    {at::kShort, kInt16},
    {at::kUInt16, kUInt16},
    {at::kUInt32, kUInt32},
    {at::kUInt64, kUInt64},
    {at::kDouble, kFloat64},
    {at::kComplexHalf, kComplex32},
    {at::kComplexFloat, kComplex64},
    {at::kComplexDouble, kComplex128},
    {at::kFloat8_e5m2, kFloat8E5M2},
    {at::kFloat8_e4m3fn, kFloat8E4M3},
    {at::kFloat8_e8m0fnu, kFloat8E8M0},
    {at::kFloat4_e2m1fn_x2, kFloat4E2M1},
});

}  // namespace

DType to_dtype(c10::ScalarType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (theirs == dtype) return ours;
  }
  return kUndefined;
}

c10::ScalarType to_scalar_type(DType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (ours == dtype) return theirs;
  }
  fail(ErrorCode::kType, "PyTorch has no ", dtype);
}

DType dtype_named(int64_t number) {
  constexpr int64_t kFirstCode = 256;
  if (0 <= number && number < static_cast<int64_t>(c10::ScalarType::Undefined)) {
    const auto dtype = static_cast<c10::ScalarType>(number);
    if (dtype == at::kQUInt2x4) return kUndefined;
    return dtype == at::kQUInt4x2 ? kInt4 : to_dtype(c10::toUnderlying(dtype));
  }
  if (number < kFirstCode || number > kFirstCode + INT8_MAX) return kUndefined;
  const auto dtype = static_cast<DType>(number - kFirstCode);
  return dtype == kInt4 || ops::size_of(dtype) > 0 ? dtype : kUndefined;
}

Size TracedSizes::size_of(c10::SymInt value) {
  if (const std::optional<int64_t> known = value.maybe_as_int()) return *known;
  values_.push_back(std::move(value));
  return symbol(values_.size() - 1);
}

c10::SymInt TracedSizes::value_of(Size size) const {
  return size.symbolic() ? values_[index_of(size)] : c10::SymInt(int64_t{size});
}

Size TracedSizes::apply(Size::Operation operation, Size a, Size b) {
  using enum Size::Operation;
  const c10::SymInt left = value_of(a), right = value_of(b);
  switch (operation) {
    case kAdd: return size_of(left + right);
    case kSubtract: return size_of(left - right);
    case kMultiply: return size_of(left * right);
    case kDivide: return size_of(left / right);
    case kModulo: return size_of(left % right);
    case kMin: return size_of(left.min(right));
    default: return size_of(left.max(right));
  }
}

bool TracedSizes::holds(Size::Relation relation, Size a, Size b) {
  using enum Size::Relation;
  const c10::SymInt left = value_of(a), right = value_of(b);
  const auto compare = relation == kEqual
                           ? &c10::SymInt::sym_eq
                           : (relation == kLess ? &c10::SymInt::sym_lt : &c10::SymInt::sym_le);
  const c10::SymBool answer = (left.*compare)(right);
  if (answer.guard_or_false(__FILE__, __LINE__)) return true;
  undecided |= answer.guard_or_true(__FILE__, __LINE__);
  return false;
}

}  // namespace anynpu::backend
