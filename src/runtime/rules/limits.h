#pragma once

#include <string_view>
#include <vector>

#include "runtime/chip_profile.h"
#include "runtime/rules/claims.h"

// What the claims, and a profile, add up to for one operator on one chip.
namespace anynpu::limits {

struct Refusal {
  DTypeSet dtypes;
  const Rule* rule;
  const Claim* claim;  // Null if a profile says so.
};

struct ArgumentLimit {
  std::string_view argument;      // Empty for the first tensor.
  std::vector<Refusal> refusals;  // The first that has a dtype decides.
  DTypeSet doubted = 0;           // Warned of.
  DTypeSet supported = 0;         // Known to work.

  DTypeSet refused() const {
    DTypeSet dtypes = 0;
    for (const Refusal& refusal : refusals) dtypes |= refusal.dtypes;
    return dtypes;
  }
};

// Calls that the chip lacks, runs on the CPU, or is not documented to take.
struct CaseLimit {
  std::string_view when;  // Empty for every call.
  DTypeSet dtypes;        // Of the first tensor.
  const Rule* rule;
};

struct Limits {
  std::vector<ArgumentLimit> arguments;  // Starts with the first tensor's.
  std::vector<CaseLimit> cases;
  DTypeSet recorded = 0;  // The profile decides these, in place of any rule on a whole dtype.
  bool listed = false;    // Whether anything is known of the operator.
};

// `family` is a plain name such as "sort", and `overload` a full one such as "sort.stable".
// `profile` may be null.
ANYNPU_API Limits limits_of(std::string_view family, std::string_view overload, Families chip,
                            const ChipProfile* profile);

// The same for the emulated chip and its profile, without what is waived or switched off.
ANYNPU_API Limits active_limits_of(std::string_view family, std::string_view overload);

}  // namespace anynpu::limits
