#pragma once

#include "../aclnn/aclnn_base.h"

// The gradients of MoeTokenPermuteWithEp. A slot whose sorted index v lies in the range
// [start, end) takes row v - start of both gradients; any other takes zero. tokenGradOut [T, H]
// sums each token's slots, and probsGradOut is [T, numTopk].
// A bad shape or value gives ACLNN_ERR_PARAM_INVALID.
// Needs A2 or later.
ACL_API aclnnStatus aclnnMoeTokenPermuteWithEpGradGetWorkspaceSize(
    const aclTensor* permutedTokensOutputGrad, const aclTensor* sortedIndices,
    const aclTensor* permutedProbsOutputGradOptional, int64_t numTopk,
    const aclIntArray* rangeOptional, bool paddedMode, const aclTensor* tokenGradOut,
    const aclTensor* probsGradOut, uint64_t* workspaceSize, aclOpExecutor** executor);

ACL_API aclnnStatus aclnnMoeTokenPermuteWithEpGrad(void* workspace, uint64_t workspaceSize,
                                                   aclOpExecutor* executor, aclrtStream stream);
