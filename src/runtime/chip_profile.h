#pragma once

#include <functional>
#include <map>
#include <string>

#include "runtime/dtype_set.h"
#include "runtime/export.h"

namespace anynpu {

// What the script of `anynpu record` saw on a chip. docs/record.md gives the file's format.
struct ChipProfile {
  // A dtype that is in none of the sets was not tried, or means nothing for the operator.
  struct Operator {
    DTypeSet accepted = 0;
    DTypeSet refused = 0;  // With an error, a crash or a hang.
    DTypeSet on_cpu = 0;

    DTypeSet tried() const { return accepted | refused | on_cpu; }
  };

  std::string chip;
  std::string cann;
  // By the names of rules/operators.txt, with a case after a colon: "index_put:mask-index".
  std::map<std::string, Operator, std::less<>> operators;
};

// Throws, naming the file, the line and the cause, unless it is a whole profile.
ANYNPU_API ChipProfile read_profile(const std::string& path);

// The one that ANYNPU_PROFILE names, or null. Read once; throws while it cannot be read.
ANYNPU_API const ChipProfile* active_profile();

}  // namespace anynpu
