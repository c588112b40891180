#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/rules/limits.h"

// A call that meets a limit, and how the user hears of it.
namespace anynpu::limits {

struct Breach {
  const Rule* rule;
  std::string detail;       // Names the operator, the argument and the dtype.
  std::string_view kernel;  // The aclnn function, if it is known.
};

// The one dtype `seen` in `parameter`, such as "Tensor self", is not among `supported`.
ANYNPU_API std::string not_implemented(std::string_view parameter, DTypeSet seen,
                                       DTypeSet supported);

// What the one dtype `seen` meets, if anything. The lists of the aclnn kernels do not bind the
// `older_kernels` that jit_compile uses, so there their refusals are only doubts.
ANYNPU_API std::optional<Breach> find_breach(const ArgumentLimit& limit, std::string_view parameter,
                                             DTypeSet seen, bool older_kernels = false);

// Whether a cast on the device, from one dtype to another, meets a limit.
ANYNPU_API std::optional<Breach> find_cast_breach(DTypeSet from, DTypeSet to);

// Refuses in the three lines that torch_npu prints, or warns once for the operator and the dtype.
ANYNPU_API void announce(std::string_view op, const Breach& breach);

}  // namespace anynpu::limits
