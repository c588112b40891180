#pragma once

#include <cstdint>
#include <vector>

#include "runtime/export.h"

// Notices accesses through bare pointers, such as NumPy's, by protecting the pages around them. An
// access lifts its range's protection and then goes ahead. Other faults go to the earlier handler.
namespace anynpu::sanitizer {

// Whole pages.
struct GuardedRange {
  int64_t begin;
  int64_t end;
  bool readable;
  bool operator==(const GuardedRange&) const = default;
};

// Called inside a signal handler, but only for an address in a range, so on a thread that was
// moving or computing on data. `writes` is false if that is unknown.
using FaultHandler = void (*)(const void* address, bool writes);

// Replaces the owner's earlier ranges. They must hold data only, and stay mapped until replaced.
ANYNPU_API void guard_pages(const void* owner, std::vector<GuardedRange> ranges,
                            FaultHandler handler);

}  // namespace anynpu::sanitizer
