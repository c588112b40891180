#pragma once

#include "../aclnn/aclnn_base.h"

// x * cos + R(x) * sin along the last axis, where R turns each pair (a, b) into (-b, a). A pair has
// one value in each half with mode 0, and is two neighbours with mode 1.
ACL_API aclnnStatus aclnnRotaryPositionEmbeddingGetWorkspaceSize(
    const aclTensor* x, const aclTensor* cos, const aclTensor* sin, int64_t mode, aclTensor* out,
    uint64_t* workspaceSize, aclOpExecutor** executor);

ACL_API aclnnStatus aclnnRotaryPositionEmbedding(void* workspace, uint64_t workspaceSize,
                                                 aclOpExecutor* executor, aclrtStream stream);
