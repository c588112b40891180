#include "torch/device/options.h"

#include <map>

#include "runtime/fork.h"
#include "runtime/settings.h"

namespace anynpu::backend {
namespace {

Guarded<std::map<std::string, std::string>>& options() {
  static auto* const values = new Guarded<std::map<std::string, std::string>>;
  return *values;
}

}  // namespace

void set_option(const std::string& key, const std::string& value) {
  const std::scoped_lock lock(options().mutex);
  options().value[key] = value;
}

std::optional<std::string> option(const std::string& key) {
  const std::scoped_lock lock(options().mutex);
  const auto found = options().value.find(key);
  return found != options().value.end() ? std::optional(found->second) : std::nullopt;
}

bool jit_compile_is_on() { return option("jitCompile") == "enable"; }

bool internal_formats_allowed() {
  const Families family = settings().chip.family;
  if (family == k950) return false;
  const std::optional<std::string> chosen = option("ALLOW_INTERNAL_FORMAT");
  return chosen ? *chosen == "enable" : (family & kBeforeA2) != 0;
}

}  // namespace anynpu::backend
