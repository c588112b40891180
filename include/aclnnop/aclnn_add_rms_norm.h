#pragma once

#include "../aclnn/aclnn_base.h"

// xOut = x1 + x2, followed by aclnnRmsNorm.
ACL_API aclnnStatus aclnnAddRmsNormGetWorkspaceSize(const aclTensor* x1, const aclTensor* x2,
                                                    const aclTensor* gamma, double epsilon,
                                                    const aclTensor* yOut, const aclTensor* rstdOut,
                                                    const aclTensor* xOut, uint64_t* workspaceSize,
                                                    aclOpExecutor** executor);

ACL_API aclnnStatus aclnnAddRmsNorm(void* workspace, uint64_t workspaceSize,
                                    aclOpExecutor* executor, aclrtStream stream);
