#pragma once

#include <cstdint>
#include <optional>

#include "runtime/chip.h"
#include "runtime/export.h"

namespace anynpu {

inline constexpr int kMaxDevices = 16;

enum class EngineKind : uint8_t { kHost, kCuda };
enum class RuleMode : uint8_t { kEnforce, kWarn, kOff };

struct Settings {
  std::optional<EngineKind> engine;  // ANYNPU_ENGINE; empty for auto.
  std::optional<int> devices;        // ANYNPU_DEVICES
  Chip chip;                         // ANYNPU_CHIP
  RuleMode rules;                    // ANYNPU_RULES
  bool launch_blocking;              // ASCEND_LAUNCH_BLOCKING
};

// Read from the environment once. Throws, listing the valid values, while a variable is invalid.
ANYNPU_API const Settings& settings();

}  // namespace anynpu
