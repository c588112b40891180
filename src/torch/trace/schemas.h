#pragma once

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <array>
#include <string_view>

// How an operator uses its arguments.
namespace anynpu::backend {

inline bool writes_argument(const c10::FunctionSchema& schema, size_t position) {
  const c10::AliasInfo* alias = schema.arguments()[position].alias_info();
  return alias != nullptr && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                                      &c10::AliasInfo::isWrite));
}

// Whether an index or a mask chooses the elements that are used.
inline bool indexes_argument(const c10::FunctionSchema& schema, size_t position) {
  constexpr auto kIndexing = std::to_array<std::string_view>(
      {"aten::index", "aten::index_select", "aten::gather", "aten::take", "aten::masked_select",
       "aten::_embedding_bag", "aten::_embedding_bag_forward_only", "aten::_index_put_impl_",
       "aten::index_add_", "aten::index_copy_", "aten::index_fill_", "aten::index_reduce_",
       "aten::masked_fill_", "aten::masked_scatter_", "aten::put_", "aten::scatter_",
       "aten::scatter_add_", "aten::scatter_reduce_"});
  return position == 0 && std::ranges::find(kIndexing, schema.name()) != kIndexing.end();
}

}  // namespace anynpu::backend
