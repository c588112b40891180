#pragma once

#include "../aclnn/aclnn_base.h"

// The gradient of aclnnSwiGlu, with the shape of x.
ACL_API aclnnStatus aclnnSwiGluGradGetWorkspaceSize(const aclTensor* yGrad, const aclTensor* x,
                                                    int64_t dim, const aclTensor* out,
                                                    uint64_t* workspaceSize,
                                                    aclOpExecutor** executor);

ACL_API aclnnStatus aclnnSwiGluGrad(void* workspace, uint64_t workspaceSize,
                                    aclOpExecutor* executor, aclrtStream stream);
