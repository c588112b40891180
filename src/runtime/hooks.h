#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "runtime/export.h"

// What the runtime asks of the program around it. The defaults suit a plain C program; PyTorch and
// Python install their own when they load, before any other thread uses the runtime.
namespace anynpu {

struct StackFrame {
  std::string file;
  int line;
  std::string function;
};

struct Hooks {
  // Shows a warning to the user.
  void (*warn)(const std::string& message);
  // The user's innermost frames, innermost first. Empty if unknown.
  std::vector<StackFrame> (*stack)(size_t max_frames);
  // Calls `wait_a_while` until it returns true. May release locks around it, and throw between
  // calls to interrupt the wait.
  void (*wait)(const std::function<bool()>& wait_a_while);
};

ANYNPU_API Hooks& hooks();

// Warns the first time that `key` is seen in this process.
ANYNPU_API void warn_once(const std::string& key, const std::string& message);

}  // namespace anynpu
