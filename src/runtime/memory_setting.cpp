#include "runtime/memory_setting.h"

#include <algorithm>
#include <cmath>

#include "runtime/error.h"

namespace anynpu {
namespace {

// G, GB and GiB all mean 2^30.
std::optional<uint64_t> read_memory_setting() {
  const std::string given = environment("ANYNPU_MEMORY").value_or("");
  if (given.empty()) return std::nullopt;
  constexpr std::string_view kUnits = "kmgt";
  const std::string text = lowercase(given);
  const size_t unit = std::min(text.find_first_of(kUnits), text.size());
  const std::string number = text.substr(0, unit);
  const std::string suffix = text.substr(std::min(unit + 1, text.size()));
  const size_t power = unit < text.size() ? kUnits.find(text[unit]) + 1 : 0;
  const double bytes =
      std::ldexp(parse_real(trim(number)).value_or(0), 10 * static_cast<int>(power));
  const bool in_range = bytes >= 0x1p25 && bytes <= 0x1p44;
  if (!in_range || (!suffix.empty() && suffix != "b" && suffix != "ib")) {
    fail(ErrorCode::kValue, "ANYNPU_MEMORY='", given,
         "' is not valid. Use a size from 32MiB to 16TiB, such as 4GiB");
  }
  return static_cast<uint64_t>(bytes);
}

}  // namespace

std::optional<uint64_t> memory_setting() {
  static const std::optional<uint64_t> bytes = read_memory_setting();
  return bytes;
}

}  // namespace anynpu
