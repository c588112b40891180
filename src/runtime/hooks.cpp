#include "runtime/hooks.h"

#include <iostream>
#include <set>

#include "runtime/fork.h"

namespace anynpu {

Hooks& hooks() {
  static Hooks installed{
      .warn =
          [](const std::string& message) { std::cerr << "[anynpu] warning: " + message + '\n'; },
      .stack = [](size_t) { return std::vector<StackFrame>(); },
      .wait =
          [](const std::function<bool()>& wait_a_while) {
            while (!wait_a_while()) {
            }
          }};
  return installed;
}

void warn_once(const std::string& key, const std::string& message) {
  static auto* const seen = new Guarded<std::set<std::string>>;
  {
    const std::scoped_lock lock(seen->mutex);
    if (!seen->value.insert(key).second) return;
  }
  hooks().warn(message);
}

}  // namespace anynpu
