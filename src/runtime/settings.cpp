#include "runtime/settings.h"

#include "runtime/chip_profile.h"
#include "runtime/error.h"
#include "runtime/memory_setting.h"

namespace anynpu {
namespace {

// An empty variable counts as unset, as it does in shells and CI files.
std::string read(const char* variable, const char* fallback) {
  const std::string value = lowercase(environment(variable).value_or(""));
  return value.empty() ? fallback : value;
}

[[noreturn]] void reject(const char* variable, const std::string& valid) {
  fail(ErrorCode::kValue, variable, "='", environment(variable).value_or(""),
       "' is not valid. Use one of: ", valid);
}

std::optional<EngineKind> read_engine() {
  const std::string value = read("ANYNPU_ENGINE", "auto");
  if (value == "auto") return std::nullopt;
  if (value == "host" || value == "cpu") return EngineKind::kHost;
  if (value == "cuda") return EngineKind::kCuda;
  reject("ANYNPU_ENGINE", "auto, host, cpu, cuda");
}

std::optional<int> read_devices() {
  const std::string value = read("ANYNPU_DEVICES", "");
  if (value.empty()) return std::nullopt;
  const int64_t count = parse_int(value).value_or(0);
  if (count < 1 || count > kMaxDevices) reject("ANYNPU_DEVICES", concat("1 to ", kMaxDevices));
  return static_cast<int>(count);
}

Chip read_chip() {
  const ChipProfile* profile = active_profile();
  const std::optional<Chip> chip =
      find_chip(read("ANYNPU_CHIP", profile != nullptr ? profile->chip.c_str() : "Ascend910B3"));
  if (!chip && profile != nullptr && read("ANYNPU_CHIP", "").empty()) {
    fail(ErrorCode::kValue, "ANYNPU_PROFILE is of the unknown chip '", profile->chip,
         "'. Set ANYNPU_CHIP to its nearest relative among: ", known_chip_names());
  }
  if (!chip) reject("ANYNPU_CHIP", known_chip_names());
  return *chip;
}

RuleMode read_rules() {
  const std::string value = read("ANYNPU_RULES", "enforce");
  if (value == "enforce") return RuleMode::kEnforce;
  if (value == "warn") return RuleMode::kWarn;
  if (value == "off") return RuleMode::kOff;
  reject("ANYNPU_RULES", "enforce, warn, off");
}

}  // namespace

const Settings& settings() {
  [[maybe_unused]] static const std::optional<uint64_t> checked_with_the_rest = memory_setting();
  // Never destroyed: tensors may be freed while the process exits.
  static const Settings* const values =
      new Settings{.engine = read_engine(),
                   .devices = read_devices(),
                   .chip = read_chip(),
                   .rules = read_rules(),
                   .launch_blocking = environment("ASCEND_LAUNCH_BLOCKING") == "1"};
  return *values;
}

}  // namespace anynpu
