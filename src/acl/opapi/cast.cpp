#include "ops/cast/cast.h"
#include "acl/opapi/entry.h"
#include "aclnnop/aclnn_cast.h"

ANYNPU_ACLNN(Cast, cast, kParamInvalid, self, dtype, out)
