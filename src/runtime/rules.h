#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/chip.h"
#include "runtime/error.h"
#include "runtime/export.h"

namespace anynpu {

enum class RuleBasis : uint8_t {
  kKnown,   // torch_npu's source or tests, or a public error report. Enforced.
  kManual,  // Only a manual's stated limit. Never more than a warning.
};

// One way in which Ascend differs from PyTorch. All of them are in rule_table.h.
struct Rule {
  std::string_view id;
  Families chips;
  RuleBasis basis;
  std::string_view summary;
  std::string_view remedy;
};

// Call when the rule's condition is met; `detail` says what was seen. True if the caller must now
// behave as the hardware does. Otherwise it behaves as PyTorch does, and the user has been warned
// (once per call site) unless rules are off or this chip is exempt.
ANYNPU_API bool enforced(const Rule& rule, const std::string& detail);

// For a rule under which the hardware refuses the call: throws if enforced().
ANYNPU_API void refuse(const Rule& rule, const std::string& detail,
                       ErrorDomain domain = ErrorDomain::kOps, ErrorCode code = ErrorCode::kValue);

// `detail`, then the rule's remedy and id.
ANYNPU_API std::string describe(const Rule& rule, const std::string& detail);

}  // namespace anynpu
