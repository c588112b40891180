// What every operator's header needs.
//
// An operator is called in two phases. aclnnXGetWorkspaceSize checks the arguments, and returns an
// executor and the size of the device memory that it needs. aclnnX queues the work on a stream.
// An argument whose name ends in Optional may be null, and so may an output that is not written.
#pragma once

#include "acl_meta.h"
