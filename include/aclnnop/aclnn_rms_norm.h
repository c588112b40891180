#pragma once

#include "../aclnn/aclnn_base.h"

// y = x * rstd * gamma over the last axes of x, which are those of gamma. rstdOut is float32, with
// those axes kept as 1.
ACL_API aclnnStatus aclnnRmsNormGetWorkspaceSize(const aclTensor* x, const aclTensor* gamma,
                                                 double epsilon, const aclTensor* yOut,
                                                 const aclTensor* rstdOut, uint64_t* workspaceSize,
                                                 aclOpExecutor** executor);

ACL_API aclnnStatus aclnnRmsNorm(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                 aclrtStream stream);
