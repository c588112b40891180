#include "check.h"

#include <cstdlib>
#include <iostream>
#include <map>

namespace anynpu::testing {
namespace {

std::map<std::string_view, void (*)()>& tests() {
  static std::map<std::string_view, void (*)()> all;
  return all;
}

}  // namespace

bool add_test(const char* name, void (*test)()) noexcept {
  return tests().emplace(name, test).second;
}

void check(bool holds, const char* text, std::source_location where) {
  if (holds) return;
  std::cerr << where.file_name() << ':' << where.line() << ": failed: " << text << '\n';
  std::abort();
}

}  // namespace anynpu::testing

int main() {
  for (const auto& [name, test] : anynpu::testing::tests()) {
    std::cerr << name << '\n';
    test();
  }
  std::cout << anynpu::testing::tests().size() << " passed, 0 failed\n";
}
