// The runtime, in libascendcl.
#pragma once

#include "acl_base.h"
#include "acl_rt.h"

// configPath is null, empty or a readable file. Its dump and profiling options have no effect.
ACL_API aclError aclInit(const char* configPath);
ACL_API aclError aclFinalize(void);
