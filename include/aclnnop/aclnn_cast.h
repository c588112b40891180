#pragma once

#include "../aclnn/aclnn_base.h"

// Converts self to dtype, which is the type of out. Floats become integers by truncation, and NaN
// becomes 0. HiFloat8 converts to and from float32, float16 and bfloat16.
// A bad shape or value gives ACLNN_ERR_PARAM_INVALID.
ACL_API aclnnStatus aclnnCastGetWorkspaceSize(const aclTensor* self, aclDataType dtype,
                                              aclTensor* out, uint64_t* workspaceSize,
                                              aclOpExecutor** executor);

ACL_API aclnnStatus aclnnCast(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor,
                              aclrtStream stream);
