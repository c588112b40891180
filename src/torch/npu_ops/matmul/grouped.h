#pragma once

#include <vector>

#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/matmul/layer.h"

namespace anynpu::backend::matmul {

inline constexpr int64_t kMaxGroups = 1024;

// A call of npu_grouped_matmul that has been checked.
struct GroupedProduct {
  enum class Split : int8_t { kNone = -1, kRows = 0, kAlongK = 2 };  // The values of group_type.

  Tensors x;
  Tensors token_scales;       // One for each x, or none.
  std::vector<Layer> layers;  // One for each group, or one with an axis of groups.
  Split split = Split::kRows;
  int64_t group_count = 0;
  Arg group_list;
  GroupListType list_type = GroupListType::kEnds;
  std::vector<Group> listed;  // In place of group_list.
  bool by_pairs = false;      // x has a tensor for each group.
  bool single_result = false;
  int64_t act_type = 0;
  DType result = kFloat32;
};

inline void check_rows(const ops::Call& call, const Group& group, Size rows) {
  call.check(group.size() == rows, "group_list gives group ", group.index, ' ', group.size(),
             " rows, but its x has ", rows);
}

// The group sizes stay on the device if our own kernel takes the call, as on Hopper, or else
// PyTorch's grouped GEMM, for bfloat16. Everything else reads them and multiplies group by group.
Tensors multiply_groups(Op& op, const GroupedProduct& product);

}  // namespace anynpu::backend::matmul
