#include "torch/npu_ops/collective/group.h"

#include <algorithm>

#include "torch/npu_ops/core/binding.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::collective {

std::shared_ptr<hccl::Communicator> find_group(const Op& op, std::string_view argument,
                                               std::string_view size_argument) {
  const std::string_view name = op.arguments()[argument].toStringView();
  std::shared_ptr<hccl::Communicator> group = hccl::Communicator::find(name);
  op.check(group != nullptr, argument, " must be a name from get_hccl_comm_name(), got '", name,
           "'");
  if (const c10::IValue& size = op.arguments()[size_argument]; !size.isNone()) {
    op.check(size.toInt() == group->size(), size_argument, " must be the group's size, ",
             group->size(), ", got ", size.toInt());
  }
  return group;
}

Tensor gather_rows(hccl::Communicator& group, const Tensor& rows, std::string terms) {
  c10::DimVector shape(rows.sizes());
  shape[0] *= group.size();
  const Tensor all = rows.new_empty(shape);
  hccl::all_gather_into_tensor(group, {all}, {rows}, in_order(std::move(terms)));
  return all;
}

Tensor scatter_sums(hccl::Communicator& group, const Tensor& rows) {
  const Tensor own = rows.new_empty({rows.size(0) / group.size(), rows.size(1)});
  hccl::reduce_scatter_tensor(group, {own}, {rows}, {}, in_order());
  return own;
}

void check_comm_mode(const Op& op) {
  if (const c10::IValue& mode = op.arguments()["comm_mode"]; !mode.isNone()) {
    op.check_choice("comm_mode", mode.toStringView(), {"ai_cpu", "aiv", "ccu"});
  }
}

Tensors call_operator(std::string_view name,
                      std::initializer_list<std::pair<std::string_view, c10::IValue>> arguments) {
  const std::vector<Operator*>& all = Operator::all();
  const auto found =
      std::ranges::find(all, name, [](const Operator* one) { return one->binding().name; });
  if (found == all.end()) fail(ErrorCode::kInternal, "there is no operator ", name);
  const torch::jit::Stack stack = (*found)->by_name([&](std::string_view wanted) {
    for (const auto& [argument, value] : arguments) {
      if (argument == wanted && !(value.isTensor() && !value.toTensor().defined())) return value;
    }
    return c10::IValue();
  });
  Tensors results(stack.size());
  std::ranges::transform(stack, results.begin(), Arguments::tensor_in);
  return results;
}

}  // namespace anynpu::backend::collective
