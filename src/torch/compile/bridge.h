#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "runtime/export.h"

namespace anynpu::backend {

// How compiled code, which has the engine's tensors, calls an operator that needs npu tensors.
struct Bridge {
  std::string name;  // Of an operator in `anynpu_bridge`, defined with the target's schema.
  std::string target;
  std::string overload;
  int device;
  std::vector<size_t>
      on_cpu;  // The arguments that were on the CPU before the graph was retargeted.
};

// Gives the operator its kernel.
ANYNPU_API void register_bridge(Bridge bridge);

}  // namespace anynpu::backend
