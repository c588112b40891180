#pragma once

#include "../aclnn/aclnn_base.h"

// The gradients of aclnnRmsNorm. dgammaOut is float32.
ACL_API aclnnStatus aclnnRmsNormGradGetWorkspaceSize(const aclTensor* dy, const aclTensor* x,
                                                     const aclTensor* rstd, const aclTensor* gamma,
                                                     const aclTensor* dxOut,
                                                     const aclTensor* dgammaOut,
                                                     uint64_t* workspaceSize,
                                                     aclOpExecutor** executor);

ACL_API aclnnStatus aclnnRmsNormGrad(void* workspace, uint64_t workspaceSize,
                                     aclOpExecutor* executor, aclrtStream stream);
