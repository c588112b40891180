#include "acl/opapi/entry.h"
#include "aclnnop/aclnn_moe_compute_expert_tokens.h"
#include "aclnnop/aclnn_moe_finalize_routing.h"
#include "aclnnop/aclnn_moe_finalize_routing_v2.h"
#include "aclnnop/aclnn_moe_finalize_routing_v2_grad.h"
#include "aclnnop/aclnn_moe_gating_top_k.h"
#include "aclnnop/aclnn_moe_gating_top_k_softmax.h"
#include "aclnnop/aclnn_moe_gating_top_k_softmax_v2.h"
#include "aclnnop/aclnn_moe_init_routing.h"
#include "aclnnop/aclnn_moe_init_routing_v2.h"
#include "aclnnop/aclnn_moe_init_routing_v2_grad.h"
#include "aclnnop/aclnn_moe_init_routing_v3.h"
#include "aclnnop/aclnn_moe_re_routing.h"
#include "aclnnop/aclnn_moe_token_permute.h"
#include "aclnnop/aclnn_moe_token_permute_grad.h"
#include "aclnnop/aclnn_moe_token_permute_with_ep.h"
#include "aclnnop/aclnn_moe_token_permute_with_ep_grad.h"
#include "aclnnop/aclnn_moe_token_permute_with_routing_map.h"
#include "aclnnop/aclnn_moe_token_permute_with_routing_map_grad.h"
#include "aclnnop/aclnn_moe_token_unpermute.h"
#include "aclnnop/aclnn_moe_token_unpermute_grad.h"
#include "aclnnop/aclnn_moe_token_unpermute_with_ep.h"
#include "aclnnop/aclnn_moe_token_unpermute_with_ep_grad.h"
#include "aclnnop/aclnn_moe_token_unpermute_with_routing_map.h"
#include "aclnnop/aclnn_moe_token_unpermute_with_routing_map_grad.h"
#include "ops/moe/finalize_routing.h"
#include "ops/moe/gating.h"
#include "ops/moe/init_routing.h"
#include "ops/moe/permute.h"
#include "ops/moe/regroup.h"
#include "ops/moe/routing_map.h"

ANYNPU_ACLNN(MoeTokenPermute, moe_token_permute, kTilingError, tokens, indices, numOutTokens,
             paddedMode, permuteTokensOut, sortedIndicesOut)

ANYNPU_ACLNN(MoeTokenPermuteGrad, moe_token_permute_grad, kParamInvalid, permutedOutputGrad,
             sortedIndices, numTopk, paddedMode, out)

ANYNPU_ACLNN(MoeTokenUnpermute, moe_token_unpermute, kTilingError, permutedTokens, sortedIndices,
             probsOptional, paddedMode, restoreShapeOptional, out)

ANYNPU_ACLNN(MoeTokenUnpermuteGrad, moe_token_unpermute_grad, kTilingError, permuteTokens,
             unpermutedTokensGrad, sortedIndices, probsOptional, paddedMode, restoreShapeOptional,
             permutedTokensGradOut, probsGradOut)

ANYNPU_ACLNN(MoeTokenPermuteWithEp, moe_token_permute_with_ep, kTilingError, tokens, indices,
             probsOptional, rangeOptional, numOutTokens, paddedMode, permuteTokensOut,
             sortedIndicesOut, permuteProbsOut)

ANYNPU_ACLNN(MoeTokenPermuteWithEpGrad, moe_token_permute_with_ep_grad, kParamInvalid,
             permutedTokensOutputGrad, sortedIndices, permutedProbsOutputGradOptional, numTopk,
             rangeOptional, paddedMode, tokenGradOut, probsGradOut)

ANYNPU_ACLNN(MoeTokenUnpermuteWithEp, moe_token_unpermute_with_ep, kTilingError, permutedTokens,
             sortedIndices, probsOptional, numTopk, rangeOptional, paddedMode, restoreShapeOptional,
             out)

ANYNPU_ACLNN(MoeTokenUnpermuteWithEpGrad, moe_token_unpermute_with_ep_grad, kTilingError,
             unpermutedTokensGrad, sortedIndices, permutedTokensOptional, probsOptional, paddedMode,
             restoreShapeOptional, rangeOptional, topkNum, permutedTokensGradOut, probsGradOut)

ANYNPU_ACLNN(MoeTokenPermuteWithRoutingMap, moe_token_permute_with_routing_map, kParamInvalid,
             tokens, routingMap, probsOptional, numOutTokens, dropAndPad, permuteTokensOut,
             permuteProbsOutOptional, sortedIndicesOut)

ANYNPU_ACLNN(MoeTokenPermuteWithRoutingMapGrad, moe_token_permute_with_routing_map_grad,
             kParamInvalid, permutedTokenOutputGrad, permutedProbsOutputGradOptional, sortedIndices,
             routingMapOptional, numExperts, tokensNum, dropAndPad, tokensGradOut,
             probsGradOutOptional)

ANYNPU_ACLNN(MoeTokenUnpermuteWithRoutingMap, moe_token_unpermute_with_routing_map, kParamInvalid,
             permutedTokens, sortedIndices, routingMapOptional, probsOptional, paddedMode,
             restoreShapeOptional, unpermutedTokens, outIndex, permuteTokenId, permuteProbs)

ANYNPU_ACLNN(MoeTokenUnpermuteWithRoutingMapGrad, moe_token_unpermute_with_routing_map_grad,
             kTilingError, unpermutedTokensGrad, outIndex, permuteTokenId, routingMapOptional,
             permutedTokensOptional, probsOptional, dropAndPad, restoreShapeOptional,
             permutedTokensGradOut, probsGradOutOptional)

ANYNPU_ACLNN(MoeGatingTopKSoftmax, moe_gating_top_k_softmax, kTilingError, x, finishedOptional, k,
             yOut, expertIdxOut, rowIdxOut)

ANYNPU_ACLNN(MoeGatingTopKSoftmaxV2, moe_gating_top_k_softmax_v2, kTilingError, x, finishedOptional,
             k, renorm, outputSoftmaxResultFlag, yOut, expertIdxOut, softmaxResultOutOptional)

ANYNPU_ACLNN(MoeGatingTopK, moe_gating_top_k, kTilingError, x, biasOptional, k, kGroup, groupCount,
             groupSelectMode, renorm, normType, outFlag, routedScalingFactor, eps, yOut,
             expertIdxOut, outOut)

ANYNPU_ACLNN(MoeInitRouting, moe_init_routing, kTilingError, x, rowIdx, expertIdx, activeNum,
             expandedXOut, expandedRowIdxOut, expandedExpertIdxOut)

ANYNPU_ACLNN(MoeInitRoutingV2, moe_init_routing_v2, kTilingError, x, expertIdx, activeNumOptional,
             expertCapacityOptional, expertNumOptional, dropPadModeOptional,
             expertTokensCountOrCumsumFlagOptional, expertTokensBeforeCapacityFlagOptional,
             expandedXOut, expandedRowIdxOut, expertTokensCountOrCumsumOutOptional,
             expertTokensBeforeCapacityOutOptional)

ANYNPU_ACLNN(MoeInitRoutingV2Grad, moe_init_routing_v2_grad, kTilingError, gradExpandedX,
             expandedRowIdx, topK, dropPadMode, activeNum, out)

ANYNPU_ACLNN(MoeInitRoutingV3, moe_init_routing_v3, kInvalidShapeOrTilingError, x, expertIdx,
             scaleOptional, offsetOptional, activeNum, expertCapacity, expertNum, dropPadMode,
             expertTokensNumType, expertTokensNumFlag, quantMode, activeExpertRangeOptional,
             rowIdxType, expandedXOut, expandedRowIdxOut, expertTokensCountOrCumsumOut,
             expandedScaleOut)

ANYNPU_ACLNN(MoeFinalizeRouting, moe_finalize_routing, kTilingError, expandedX, x1, x2Optional,
             bias, scales, expandedRowIdx, expandedExpertIdx, out)

ANYNPU_ACLNN(MoeFinalizeRoutingV2, moe_finalize_routing_v2, kTilingError, expandedX, expandedRowIdx,
             x1Optional, x2Optional, biasOptional, scalesOptional, expertIdxOptional, dropPadMode,
             out)

ANYNPU_ACLNN(MoeFinalizeRoutingV2Grad, moe_finalize_routing_v2_grad, kTilingError, gradY,
             expandedRowIdx, expandedXOptional, scalesOptional, expertIdxOptional, biasOptional,
             dropPadMode, activeNum, expertNum, expertCapacity, gradExpandedXOut, gradScalesOut)

ANYNPU_ACLNN(MoeComputeExpertTokens, moe_compute_expert_tokens, kTilingError, sortedExperts,
             numExperts, out)

ANYNPU_ACLNN(MoeReRouting, moe_re_routing, kTilingError, tokens, expertTokenNumPerRank,
             perTokenScalesOptional, expertTokenNumType, idxType, permuteTokensOut,
             permutePerTokenScalesOut, permuteTokenIdxOut, expertTokenNumOut)
