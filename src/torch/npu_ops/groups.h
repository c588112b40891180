#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "ops/groups/groups.h"
#include "torch/npu_ops/composition.h"

// Consecutive groups of rows, one for each expert.
namespace anynpu::backend {

// How a list describes them. These are the values of group_list_type.
enum class GroupListType : uint8_t { kEnds = 0, kSizes = 1, kPairs = 2 };

struct Group {
  int64_t index;
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  at::Tensor of(const at::Tensor& tensor, int64_t axis = 0) const {
    return tensor.slice(axis, begin, end);
  }
};

// Throws unless the groups lie in order within `total` rows.
inline std::vector<Group> to_groups(const Composition& op, std::string_view argument,
                                    std::span<const int64_t> list, GroupListType type,
                                    int64_t total) {
  const bool pairs = type == GroupListType::kPairs;
  const int64_t count = std::ssize(list) / (pairs ? 2 : 1);
  std::vector<Group> groups;
  for (int64_t i = 0, begin = 0; i < count; begin = groups[i++].end) {
    const int64_t index = pairs ? list[2 * i] : i;
    const int64_t entry = list[pairs ? 2 * i + 1 : i];
    const int64_t least = type == GroupListType::kEnds ? begin : 0;
    op.check(0 <= index && index < count, argument, " names group ", index, " of ", count);
    op.check(entry >= least, argument, " gives group ", index, " a negative size: its entry is ",
             entry, least > 0 ? ", and entries are cumulative" : "");
    op.check(entry - least <= total - begin, argument, " runs past the ", total,
             " rows of x: group ", index, " starts at ", begin, " and has ", entry - least);
    groups.push_back({index, begin, begin + (entry - least)});
  }
  return groups;
}

// The int32 ends of the groups, from a list of ends or sizes. Nothing waits for the device, so a
// bad list is not refused but clamped.
inline at::Tensor group_ends(Composition& op, const at::Tensor& list, GroupListType type,
                             int64_t total) {
  ops::Tensor ends;
  op.output("ends", ends, ops::DType::kInt32, {list.numel()});
  op.launch(ops::GroupEnds{.count = list.numel(),
                           .list = op.input("group_list", list).as<int64_t>(),
                           .holds_sizes = type == GroupListType::kSizes,
                           .total = total,
                           .ends = ends.as<int32_t>()});
  return op.result(ends);
}

// Rows beyond all groups count as the last group's.
inline at::Tensor group_of_rows(const at::Tensor& ends, int64_t rows) {
  return at::searchsorted(ends, at::arange(rows, ends.options()), /*out_int32=*/true,
                          /*right=*/true)
      .clamp_max_(ends.numel() - 1);
}

}  // namespace anynpu::backend
