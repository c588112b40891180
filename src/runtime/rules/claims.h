#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/chip.h"
#include "runtime/dtype_set.h"
#include "runtime/export.h"
#include "runtime/rules.h"

// The lines of operators.txt and sources.txt, which are compiled into the library.
namespace anynpu::limits {

// The head of operators.txt explains these.
enum class Strength : uint8_t { kOnly, kNever, kWorks, kLists, kFails, kAvoids, kLacks, kCpu };

struct Claim {
  std::vector<std::string_view> operators;
  std::string_view argument;  // Empty for the first tensor.
  Families chips;
  Strength strength;
  DTypeSet dtypes = 0;    // None if it is about a case, or about every call.
  std::string_view when;  // The case, if any.
  std::string_view source;
  std::string_view kernel;
  std::string_view words;  // The plug-in's own, if it refuses before the kernel does.
};

struct Source {
  std::string_view id;
  std::string_view licence;
  std::string_view description;
  std::string_view link;
};

ANYNPU_API const std::vector<Claim>& claims();
ANYNPU_API const std::vector<Source>& sources();

ANYNPU_API std::string_view name_of(Strength strength);

// The rule that a call meets through this claim.
ANYNPU_API const Rule& rule_of(const Claim& claim);

}  // namespace anynpu::limits
