#pragma once

#include "../aclnn/aclnn_base.h"

// Permutes tokens [T, H] by a routingMap [T, E]. With dropAndPad every expert gets the same number
// of rows, and sortedIndicesOut maps a row to its token; without, a slot to its row.
// A bad shape or value gives ACLNN_ERR_PARAM_INVALID.
ACL_API aclnnStatus aclnnMoeTokenPermuteWithRoutingMapGetWorkspaceSize(
    const aclTensor* tokens, const aclTensor* routingMap, const aclTensor* probsOptional,
    int64_t numOutTokens, bool dropAndPad, aclTensor* permuteTokensOut,
    aclTensor* permuteProbsOutOptional, aclTensor* sortedIndicesOut, uint64_t* workspaceSize,
    aclOpExecutor** executor);

ACL_API aclnnStatus aclnnMoeTokenPermuteWithRoutingMap(void* workspace, uint64_t workspaceSize,
                                                       aclOpExecutor* executor, aclrtStream stream);
