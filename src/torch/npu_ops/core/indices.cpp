#include "torch/npu_ops/core/indices.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "ops/index/checks.h"

namespace anynpu::backend {

Tensor checked_indices(Op& op, const Tensor& indices, const Allowed& range, std::string_view rule) {
  const ops::Tensor values = op.dense("the indices", indices);
  ops::Tensor safe;
  op.output(safe, kInt64, values.shape);
  op.launch(ops::CheckRange{.count = values.numel(),
                            .values = {values.data, values.dtype},
                            .low = range.low,
                            .bound = range.bound,
                            .allowed = range.allowed.value_or(range.low),
                            .safe = safe.as<int64_t>(),
                            .otherwise = range.otherwise.value_or(range.low),
                            .report = op.reporter(rule)});
  return op.made(safe);
}

Tensor group_ends(Op& op, In list, GroupListType type, int64_t total) {
  const ops::Tensor entries = op.dense(list);
  ops::Tensor ends;
  op.output(ends, kInt32, {list.numel()});
  op.launch(ops::GroupEnds{
      .count = list.numel(),
      .list = {entries.data, entries.dtype},
      .holds_sizes = type == GroupListType::kSizes,
      .total = total,
      .ends = ends.as<int32_t>(),
      .report =
          op.reporter(list.name == "group_list" ? "group_list must give no group a negative size, "
                                                  "nor run past the {bound} rows, got {value}"
                                                : "group_index must give no group a negative size, "
                                                  "nor run past the {bound} rows, got {value}")});
  return op.made(ends);
}

Tensor group_of_rows(const Tensor& ends, int64_t rows) {
  return at::searchsorted(ends, at::arange(rows, ends.options()), /*out_int32=*/true,
                          /*right=*/true)
      .clamp_max_(ends.numel() - 1);
}

Tensor without_spare_rows(const Tensor& matrix, const Tensor& ends) {
  if (ends.numel() == 0) return matrix.zero_();
  return matrix.masked_fill_(at::arange(matrix.size(0), ends.options()).ge(ends[-1]).unsqueeze(1),
                             0);
}

std::vector<Group> to_groups(const ops::Call& op, std::string_view argument, Ints list,
                             GroupListType type, Size total) {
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
             " rows of x: group ", index, " starts at ", begin, " and its entry is ", entry);
    groups.push_back({index, begin, begin + (entry - least)});
  }
  return groups;
}

}  // namespace anynpu::backend
