#include "torch/device/options.h"

#include <map>

#include "runtime/findings.h"
#include "runtime/fork.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "runtime/text.h"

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

bool jit_compile_is_on() {
  const std::optional<std::string> chosen = option("jitCompile");
  if (chosen == "enable" || chosen == "disable") return chosen == "enable";
  return (settings().chip.family & (k910A | k310P)) != 0;
}

bool compatible_impl_is_asked() {
  static const bool by_variable = environment("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1";
  const std::optional<std::string> chosen = option("COMPATIBLE_IMPL");
  return chosen ? *chosen == "enable" : by_variable;
}

bool compatible_impl_is_on() {
  return settings().chip.family == k950 || compatible_impl_is_asked();
}

bool gelu_is_tanh() { return applies(rules::kGeluTanh) && !compatible_impl_is_on(); }

bool internal_formats_allowed() {
  const Families family = settings().chip.family;
  if (family == k950) return false;
  const std::optional<std::string> chosen = option("ALLOW_INTERNAL_FORMAT");
  return chosen ? *chosen == "enable" : (family & kBeforeA2) != 0;
}

}  // namespace anynpu::backend
