#pragma once

#include "../aclnn/aclnn_base.h"

// Copies each token once per chosen expert, in expert order. tokens is [T, H] and indices [T, K].
// sortedIndicesOut [T * K] maps a slot, token * K + choice, to its row in permuteTokensOut.
ACL_API aclnnStatus aclnnMoeTokenPermuteGetWorkspaceSize(
    const aclTensor* tokens, const aclTensor* indices, int64_t numOutTokens, bool paddedMode,
    const aclTensor* permuteTokensOut, const aclTensor* sortedIndicesOut, uint64_t* workspaceSize,
    aclOpExecutor** executor);

ACL_API aclnnStatus aclnnMoeTokenPermute(void* workspace, uint64_t workspaceSize,
                                         aclOpExecutor* executor, aclrtStream stream);
