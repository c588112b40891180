#include "runtime/devices.h"

#include "acl/acl_rt.h"
#include "acl/core/contexts.h"
#include "acl/core/status.h"
#include "runtime/stream_registry.h"

using namespace anynpu;
using namespace anynpu::acl;

aclError aclrtSetDevice(int32_t deviceId) {
  return guard(__func__, [&] { open_device(deviceId); });
}

aclError aclrtResetDevice(int32_t deviceId) {
  return guard(__func__, [&] { close_device(deviceId); });
}

aclError aclrtGetDevice(int32_t* deviceId) {
  return guard(__func__, [&] { store("deviceId", deviceId, thread_device); });
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  return guard(__func__, [&] { store("count", count, device_count); });
}

aclError aclrtGetRunMode(aclrtRunMode* runMode) {
  return guard(__func__, [&] { *not_null("runMode", runMode) = ACL_HOST; });
}

aclError aclrtSynchronizeDevice() {
  return guard(__func__, [] { synchronize_device(thread_device()); });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t deviceId) {
  return guard(__func__, [&] { store("context", context, create_context, deviceId); });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return guard(__func__, [&] { destroy_context(context); });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return guard(__func__, [&] { set_thread_context(context); });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return guard(__func__, [&] { store("context", context, thread_context); });
}
