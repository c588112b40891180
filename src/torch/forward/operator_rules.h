#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/core/ScalarType.h>

#include <atomic>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/export.h"
#include "runtime/rules/limits.h"

// The chip rules that depend on which operator runs, and on its arguments.
namespace anynpu::backend {

struct OperatorCase;

constexpr DTypeSet dtype_bit(c10::ScalarType dtype) {
  return DTypeSet{1} << static_cast<unsigned>(dtype);
}

// The limits of one overload on the emulated chip. Any thread may use it.
class ANYNPU_API OperatorRules {
 public:
  // The schema must outlive it.
  explicit OperatorRules(const c10::FunctionSchema& schema);

  // A call needs check() only if one of its tensors has one of these.
  DTypeSet ruled_dtypes() const { return ruled_dtypes_; }

  // Whether the table or the profile knows the operator.
  bool is_listed() const { return limits_.listed; }

  // Refuses, warns or reports, as each rule that the call meets has it. Fake tensors will do.
  void check(c10::ArrayRef<c10::IValue> arguments) const;

 private:
  DTypeSet judged_dtypes(size_t limit, c10::ArrayRef<c10::IValue> arguments) const;
  std::string parameter_with(size_t limit, DTypeSet dtype,
                             c10::ArrayRef<c10::IValue> arguments) const;
  void check_argument(size_t limit, DTypeSet dtypes, c10::ArrayRef<c10::IValue> arguments) const;
  void check_cases(DTypeSet dtypes, c10::ArrayRef<c10::IValue> arguments) const;

  const c10::FunctionSchema& schema_;
  limits::Limits limits_;
  std::vector<std::optional<int>> positions_;  // Of the arguments in limits_.
  std::optional<int> factory_dtype_;           // The position of a factory's `dtype`.
  std::vector<const OperatorCase*> cases_;     // For those in limits_.
  DTypeSet lacked_dtypes_ = 0;                 // Under the rules on whole dtypes.
  DTypeSet ruled_dtypes_ = 0;
  mutable std::atomic<DTypeSet> warned_{0};
};

// For a copy on the device that changes the dtype.
ANYNPU_API void check_cast(c10::ScalarType from, c10::ScalarType to);

// For one of Ascend's own operators, which the table leaves to their records: the rule on bfloat16.
void check_operator_rules(std::string_view op, DTypeSet dtypes);

// Between these, the calling thread composes what is one kernel on Ascend. The operators that it
// uses for that are not the user's, and meet no rule of this file.
void enter_own_operator();
void leave_own_operator();

struct OwnOperatorScope {
  OwnOperatorScope() { enter_own_operator(); }
  OwnOperatorScope(const OwnOperatorScope&) = delete;
  OwnOperatorScope& operator=(const OwnOperatorScope&) = delete;
  ~OwnOperatorScope() { leave_own_operator(); }
};

// Throws under TORCH_NPU_FALLBACK_CPU_DISABLE=1.
void forbid_fallback_if_asked(std::string_view op);

}  // namespace anynpu::backend
