#pragma once

namespace anynpu::backend {

// Completes every operator of ours that has a PrivateUse1 kernel: tensors that are not on npu get
// a clear refusal, and without an Autograd kernel the backward pass raises "not implemented".
void register_operator_defaults();

}  // namespace anynpu::backend
