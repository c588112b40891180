#pragma once

#include <torch/library.h>

namespace anynpu::backend {

// Some operators are composites in PyTorch and one kernel on Ascend. This has the chip rules judge
// such a call, and not its parts. It leaves alone what has an npu kernel already.
void register_whole_operators(torch::Library& aten);

}  // namespace anynpu::backend
