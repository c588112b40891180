#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/export.h"

namespace anynpu {

// A reference to anything that can be printed. With it all messages share one routine, where a
// template would be compiled again for each.
class Part {
 public:
  Part(const char* text)
      : value_(text),
        print_([](std::ostream& out, const void* it) { out << static_cast<const char*>(it); }) {}
  template <class T>
  Part(const T& value)
      : value_(static_cast<const void*>(&value)),
        print_([](std::ostream& out, const void* it) { out << *static_cast<const T*>(it); }) {}

  void print(std::ostream& out) const { print_(out, value_); }

 private:
  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

using Message = std::initializer_list<Part>;
ANYNPU_API std::string to_text(Message message);

template <class... Parts>
std::string concat(const Parts&... parts) {
  return to_text({parts...});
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
