#include "acl/opapi/entry.h"
#include "aclnnop/aclnn_add_rms_norm.h"
#include "aclnnop/aclnn_dynamic_quant.h"
#include "aclnnop/aclnn_rms_norm.h"
#include "aclnnop/aclnn_rms_norm_grad.h"
#include "aclnnop/aclnn_rotary_position_embedding.h"
#include "aclnnop/aclnn_rotary_position_embedding_grad.h"
#include "aclnnop/aclnn_swi_glu.h"
#include "aclnnop/aclnn_swi_glu_grad.h"
#include "ops/activation/swiglu.h"
#include "ops/norm/rms_norm.h"
#include "ops/quant/dynamic_quant.h"
#include "ops/rotary/rotary.h"

ANYNPU_ACLNN(RmsNorm, rms_norm, kTilingError, x, gamma, epsilon, yOut, rstdOut)

ANYNPU_ACLNN(RmsNormGrad, rms_norm_grad, kTilingError, dy, x, rstd, gamma, dxOut, dgammaOut)

ANYNPU_ACLNN(AddRmsNorm, add_rms_norm, kTilingError, x1, x2, gamma, epsilon, yOut, rstdOut, xOut)

ANYNPU_ACLNN(SwiGlu, swiglu, kTilingError, x, dim, out)

ANYNPU_ACLNN(SwiGluGrad, swiglu_grad, kTilingError, yGrad, x, dim, out)

ANYNPU_ACLNN(RotaryPositionEmbedding, rotary_position_embedding, kTilingError, x, cos, sin, mode,
             out)

ANYNPU_ACLNN(RotaryPositionEmbeddingGrad, rotary_position_embedding_grad, kTilingError, dy, cos,
             sin, xOptional, mode, dxOut, dcosOut, dsinOut)

ANYNPU_ACLNN(DynamicQuant, dynamic_quant, kParamInvalid, x, smoothScalesOptional, yOut, scaleOut)
