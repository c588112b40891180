#pragma once

#include "../aclnn/aclnn_base.h"

// silu(a) * b, where a and b are the first and the second half of x along dim.
ACL_API aclnnStatus aclnnSwiGluGetWorkspaceSize(const aclTensor* x, int64_t dim,
                                                const aclTensor* out, uint64_t* workspaceSize,
                                                aclOpExecutor** executor);

ACL_API aclnnStatus aclnnSwiGlu(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                                aclrtStream stream);
