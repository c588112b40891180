#pragma once

#include <algorithm>
#include <string_view>

namespace anynpu::backend {

// Whether one of the patterns names the ATen operator, which is given as "aten::add" or "add". A
// pattern may start or end with a '*'.
bool is_named_in(const auto& patterns, std::string_view op) {
  constexpr std::string_view kSpace = "aten::";
  if (op.starts_with(kSpace)) op.remove_prefix(kSpace.size());
  return std::ranges::any_of(patterns, [op](std::string_view text) {
    const bool any_start = text.starts_with('*');
    const bool any_end = text.ends_with('*');
    text.remove_prefix(any_start ? 1 : 0);
    text.remove_suffix(any_end ? 1 : 0);
    if (any_start) return any_end ? op.find(text) != std::string_view::npos : op.ends_with(text);
    return any_end ? op.starts_with(text) : op == text;
  });
}

}  // namespace anynpu::backend
