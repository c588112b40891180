// A weight's gradient, added to its float32 sum.

#include "ops/core/limits.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/grouped.h"

namespace anynpu::backend::matmul {
namespace {

void matmul_add_fp32(Op& op, In x, In weight, In sum) {
  op.check_tensor(x, kHalves);
  op.check_rank(x, 2);
  op.check_rank(weight, 2);
  op.check_tensor(weight, {x.dtype}, {{x.shape[0], weight.shape[1]}});
  op.check_tensor(sum, {kFloat32}, {{x.shape[1], weight.shape[1]}});
  if (op.traces()) return;

  sum->addmm_(x->t().to(at::kFloat), weight->to(at::kFloat));
}

void grouped_matmul_add(Op& op, In self, In x, In weight, In group_list, int64_t group_type,
                        int64_t list_type, Out y) {
  op.check(group_type == 2, "group_type only supports 2, but got ", group_type);
  op.check_between("group_list_type", list_type, 0, 1);
  op.no_effect("group_list_type", list_type != 0 && !ops::chip_is(k950), "before the 950");
  op.check_tensor(x, kHalves);
  op.check_rank(x, 2);
  op.check_rank(weight, 2);
  op.check_tensor(weight, {x.dtype}, {{x.shape[0], weight.shape[1]}});
  const Size groups = group_list.numel(), rows = x.shape[1], columns = weight.shape[1];
  op.check_tensor(group_list, {kInt64}, {{groups}});
  op.check_tensor(self, {kFloat32}, {{groups, rows, columns}, {groups * rows, columns}});
  Op::result(y, kFloat32, self.shape);
  const bool in_place = op.name().ends_with('_');
  if (in_place) y = *self;
  if (op.traces()) return;

  const GroupedProduct product{.x = {x->t().to(at::kFloat)},
                               .layers = {{.weight = weight->to(at::kFloat)}},
                               .split = GroupedProduct::Split::kAlongK,
                               .group_count = groups,
                               .group_list = group_list,
                               .list_type = static_cast<GroupListType>(list_type),
                               .single_result = true};
  self->add_(multiply_groups(op, product)[0].view(self->sizes()));
  if (!in_place) y = self->clone();
}

constexpr const char* kGroupedAddArguments =
    "Tensor x, Tensor weight, Tensor group_list, *, bool transpose_x=True, bool "
    "transpose_weight=False, int group_type=2, int? group_list_type=0) -> ";
constexpr std::string_view kGroupedAddExample =
    "full(2, 8, 16), half(n, 8), half(n, 16), tensor([n // 2, n])";

}  // namespace

const Operator kMatmulAddFp32({
    .schema = "atb::_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
    .summary = "`C += x.T @ weight`, in float32.",
    .examples = "half(n, 32), half(n, 16), full(32, 16)",
    .body = matmul_add_fp32,
});

const Operator kGroupedMatmulAddInPlace({
    .schema = {"npu_grouped_matmul_add_(Tensor(a!) self, ", kGroupedAddArguments, "Tensor(a!)"},
    .summary = "`self[g] += x_g.T @ weight_g` for each group of rows, in float32.",
    .examples = kGroupedAddExample,
    .body = grouped_matmul_add,
    .chips = kFromA2,
    .unsupported = "transpose_x transpose_weight",
});

const Operator kGroupedMatmulAdd({
    .schema = {"npu_grouped_matmul_add(Tensor self, ", kGroupedAddArguments, "Tensor"},
    .summary =
        "`npu_grouped_matmul_add_`, which returns a copy. As on Ascend, it too writes `self`.",
    .examples = kGroupedAddExample,
    .body = grouped_matmul_add,
    .chips = kFromA2,
    .writes = "self",
    .unsupported = "transpose_x transpose_weight",
});

}  // namespace anynpu::backend::matmul
