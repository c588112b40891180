#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "torch/npu_ops/core/op.h"

// Indices that tensors hold. The device checks them, and the next wait raises. A `rule` is a
// literal for Call::reporter().
namespace anynpu::backend {

struct Allowed {
  int64_t low = 0;
  int64_t bound = 0;                 // The first beyond it.
  std::optional<int64_t> allowed;    // One more, outside the range.
  std::optional<int64_t> otherwise;  // For what is outside it. By default `low`.
};

// An int64 copy that is safe to index with.
Tensor checked_indices(Op& op, const Tensor& indices, const Allowed& range, std::string_view rule);

// Consecutive groups of rows, one for each expert, go by a list. These are group_list_type's
// values.
enum class GroupListType : uint8_t { kEnds = 0, kSizes = 1, kPairs = 2 };

// The int32 ends of the groups, from their ends or sizes.
Tensor group_ends(Op& op, In list, GroupListType type, int64_t total);
// Rows beyond all groups count as the last group's.
Tensor group_of_rows(const Tensor& ends, int64_t rows);
// Zeroes the rows beyond all groups.
Tensor without_spare_rows(const Tensor& matrix, const Tensor& ends);

struct Group {
  int64_t index;
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  Tensor of(const Tensor& tensor, int64_t axis = 0) const { return tensor.slice(axis, begin, end); }
};

// For a list that the host has. Throws unless the groups lie in order within `total` rows.
std::vector<Group> to_groups(const ops::Call& op, std::string_view argument, Ints list,
                             GroupListType type, Size total);

}  // namespace anynpu::backend
