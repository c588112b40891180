#pragma once

#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/export.h"

namespace anynpu {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

ANYNPU_API std::string_view trim(std::string_view text);
ANYNPU_API std::string lowercase(std::string_view text);

// The pieces between separators, trimmed. Empty text has no pieces.
ANYNPU_API std::vector<std::string_view> split(std::string_view text, char separator);

// Nothing unless all of the text is one number.
ANYNPU_API std::optional<int64_t> parse_int(std::string_view text);
ANYNPU_API std::optional<double> parse_real(std::string_view text);

// The trimmed value of an environment variable, if it is set.
ANYNPU_API std::optional<std::string> environment(const char* name);

// Such as "1.50 GiB".
ANYNPU_API std::string format_bytes(uint64_t bytes);

}  // namespace anynpu
