#pragma once

#include "../aclnn/aclnn_base.h"

// Quantises each row of x * smoothScalesOptional to int8. Its float32 scale is its largest size
// over 127.
// A bad shape or value gives ACLNN_ERR_PARAM_INVALID.
ACL_API aclnnStatus aclnnDynamicQuantGetWorkspaceSize(
    const aclTensor* x, const aclTensor* smoothScalesOptional, const aclTensor* yOut,
    const aclTensor* scaleOut, uint64_t* workspaceSize, aclOpExecutor** executor);

ACL_API aclnnStatus aclnnDynamicQuant(void* workspace, uint64_t workspaceSize,
                                      aclOpExecutor* executor, aclrtStream stream);
