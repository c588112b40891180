#pragma once

#include <algorithm>

#include "ops/core/call.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"

// The limits that many operators' manuals state. They only warn.
namespace anynpu::ops {

inline bool chip_is(Families families) { return (settings().chip.family & families) != 0; }

inline void limit_to_newer_chips(const Call& call) {
  call.limit(rules::kUnlistedChip, chip_is(kFromA2), "the chip is ", settings().chip.name);
}

inline void limit_to_nonempty(const Call& call, const Tensor& tensor) {
  call.limit(rules::kFusedForm, !tensor.shape.empty(), tensor.name, " is empty, with shape ",
             tensor.shape);
}

// The 950 takes more dtypes than the manuals list.
inline void limit_to_dtypes(const Call& call, const Tensor& tensor, DTypes listed) {
  call.limit(rules::kFusedForm,
             std::ranges::find(listed, tensor.dtype) != listed.end() || chip_is(k950), tensor.name,
             " is ", tensor.dtype);
}

inline void limit_to_dtype_of(const Call& call, const Tensor& tensor, const Tensor& other) {
  call.limit(rules::kFusedForm, !tensor.present() || tensor.dtype == other.dtype, tensor.name,
             " is ", tensor.dtype, " while ", other.name, " is ", other.dtype);
}

}  // namespace anynpu::ops
