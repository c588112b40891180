#include <atomic>
#include <fstream>

#include "acl/acl.h"
#include "acl/core/contexts.h"
#include "acl/core/objects.h"
#include "acl/core/status.h"
#include "ops/core/half.h"
#include "runtime/devices.h"

using namespace anynpu;
using namespace anynpu::acl;

namespace {

enum class Stage : uint8_t { kFresh, kInitialized, kFinalized };
std::atomic<Stage> g_stage{Stage::kFresh};

}  // namespace

aclError aclInit(const char* configPath) {
  return guard(__func__, [&] {
    if (configPath != nullptr && *configPath != '\0' && !std::ifstream(configPath)) {
      fail(ErrorCode::kValue, "configPath must be a readable file, got '", configPath, "'");
    }
    engine_kind();  // Reports a bad setting now.
    if (g_stage.exchange(Stage::kInitialized) == Stage::kInitialized) {
      throw StatusError(ACL_ERROR_REPEAT_INITIALIZE, "it was called already");
    }
  });
}

aclError aclFinalize() {
  return guard(__func__, [] {
    Stage stage = Stage::kInitialized;
    if (g_stage.compare_exchange_strong(stage, Stage::kFinalized)) return drain_used_devices();
    if (stage == Stage::kFresh) throw StatusError(ACL_ERROR_UNINITIALIZE, "aclInit was not called");
    throw StatusError(ACL_ERROR_REPEAT_FINALIZE, "it was called already");
  });
}

const char* aclGetRecentErrMsg() { return recent_error(); }

const char* aclrtGetSocName() {
  return guard_pointer(__func__, [] { return settings().chip.name.c_str(); });
}

size_t aclDataTypeSize(aclDataType dataType) { return ops::size_of(to_dtype(dataType)); }

aclFloat16 aclFloatToFloat16(float value) { return ops::Float16(value).bits; }

float aclFloat16ToFloat(aclFloat16 value) {
  return static_cast<float>(ops::bit_cast<ops::Float16>(value));
}
