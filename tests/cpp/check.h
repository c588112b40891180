#pragma once

#include <source_location>
#include <string_view>

#include "runtime/error.h"

// All the framework that these tests need, so that running them takes nothing but a compiler.
namespace anynpu::testing {

bool add_test(const char* name, void (*test)()) noexcept;

// Ends the program if `holds` is false. Thread-safe.
void check(bool holds, const char* text,
           std::source_location where = std::source_location::current());

template <class Function>
bool throws(const Function& function, std::string_view part = {}) {
  try {
    function();
  } catch (const Error& error) {
    return error.message().find(part) != std::string::npos;
  }
  return false;
}

}  // namespace anynpu::testing

#define TEST(name)                                                                     \
  void name();                                                                         \
  [[maybe_unused]] const bool name##_added = ::anynpu::testing::add_test(#name, name); \
  void name()

#define CHECK(...) ::anynpu::testing::check((__VA_ARGS__), #__VA_ARGS__)
