#pragma once

#include <memory>

#include "acl/acl_base.h"
#include "runtime/engine.h"
#include "runtime/export.h"

// Which device a thread works on, and which streams belong to the C API.
//
// A thread needs a context before it can use a device, except where a framework in the same process
// has initialised the runtime: then it has the default context of the framework's current device.
namespace anynpu::acl {

// Counted: the last close_device() destroys the device's default context.
ANYNPU_API void open_device(int device);
ANYNPU_API void close_device(int device);

ANYNPU_API aclrtContext create_context(int device);
ANYNPU_API void destroy_context(aclrtContext context);
ANYNPU_API void set_thread_context(aclrtContext context);

// Both throw ACL_ERROR_RT_CONTEXT_NULL if the thread has no context.
ANYNPU_API aclrtContext thread_context();
ANYNPU_API int thread_device();

ANYNPU_API aclrtStream create_context_stream();
ANYNPU_API void destroy_context_stream(aclrtStream stream);

// Any live stream, a framework's included. Null is the default stream of the thread's device.
ANYNPU_API std::shared_ptr<Stream> stream_of(aclrtStream stream);

// Waits for all work on the devices that the C API has used.
ANYNPU_API void drain_used_devices();

}  // namespace anynpu::acl
