// The products of tensor parallelism, each with its collective.

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/distributed/collectives.h"
#include "torch/npu_ops/core/flops.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::collective {
namespace {

constexpr hccl::Launch kInOrder{.async = false};

void check_product(const Op& op, In x1, In x2, In bias) {
  op.check_tensor(x1, kHalves);
  op.check_rank(x2, 2);
  op.check_tensor(x2, {x1.dtype}, {{x1.shape[-1], x2.shape[1]}});
  op.check_optional(bias, {x1.dtype}, {{x2.shape[1]}});
}

// For the two operators that gather or scatter rows.
void check_sharded(const Op& op, In x1, In x2, In bias, int64_t world_size, MaybeInt output_dtype,
                   MaybeText comm_mode) {
  op.check_rank(x1, 2);
  check_product(op, x1, x2, bias);
  op.check_between("world_size", world_size, 1, INT32_MAX);
  op.unsupported("output_dtype", output_dtype && dtype_named(*output_dtype) != x1.dtype,
                 "unless it is the dtype of the inputs");
  op.check_choice("comm_mode", comm_mode.value_or("aiv"), {"ai_cpu", "aiv"});
  const int64_t most_ranks = (settings().chip.family & (kA3 | k950)) != 0 ? 32 : 8;
  const bool ranks_fit =
      world_size >= 2 && world_size <= most_ranks && (world_size & (world_size - 1)) == 0;
  op.limit(rules::kHcclMatmulForm, ranks_fit && x1.shape[1] >= 256 && x1.shape[1] < 65535,
           "got an inner axis of ", x1.shape[1], " and ", world_size, " ranks");
}

// A trace may come before the group exists.
std::shared_ptr<hccl::Communicator> find_group(const Op& op, std::string_view hcom,
                                               MaybeInt world_size = {}) {
  std::shared_ptr<hccl::Communicator> group = hccl::Communicator::find(hcom);
  op.check(group != nullptr, "hcom must be a name from get_hccl_comm_name(), got '", hcom, "'");
  op.check(!world_size || *world_size == group->size(), "world_size must be the group's size, ",
           group->size(), ", got ", world_size.value_or(0));
  return group;
}

Tensor product(const Tensor& x1, In x2, In bias) {
  return bias.present() ? at::addmm(*bias, x1, *x2) : at::mm(x1, *x2);
}

void all_gather_mm(Op& op, In x1, In x2, std::string_view hcom, int64_t world_size, In bias,
                   bool gather_output, MaybeInt output_dtype, MaybeText comm_mode, Out y,
                   Out gathered) {
  check_sharded(op, x1, x2, bias, world_size, output_dtype, comm_mode);
  const Shape all{x1.shape[0] * world_size, x1.shape[1]};
  Op::result(y, x1.dtype, all.with_size(1, x2.shape[1]));
  Op::result(gathered, x1.dtype, gather_output ? all : Shape{0});
  if (op.traces()) return;

  const auto group = find_group(op, hcom, world_size);
  const Tensor rows = x1->new_empty(plain(all));
  hccl::all_gather_into_tensor(*group, {rows}, {*x1}, kInOrder);
  y = product(rows, x2, bias);
  if (gather_output) gathered = rows;
}

void mm_reduce_scatter(Op& op, In x1, In x2, std::string_view hcom, int64_t world_size,
                       std::string_view reduce_op, In bias, MaybeInt output_dtype,
                       MaybeText comm_mode, Out y) {
  op.check_choice("reduce_op", reduce_op, {"sum"});
  check_sharded(op, x1, x2, bias, world_size, output_dtype, comm_mode);
  op.check(x1.shape[0] % world_size == 0, "the rows of x1 must divide among ", world_size,
           " ranks, got shape ", x1.shape);
  Op::result(y, x1.dtype, {x1.shape[0] / world_size, x2.shape[1]});
  if (op.traces()) return;

  y = x1->new_empty(plain(y.shape));
  hccl::reduce_scatter_tensor(*find_group(op, hcom, world_size), {*y}, {product(*x1, x2, bias)}, {},
                              kInOrder);
}

void mm_all_reduce(Op& op, In x1, In x2, std::string_view hcom, std::string_view reduce_op, In bias,
                   In x3, Out y) {
  op.check_choice("reduce_op", reduce_op, {"sum"});
  op.check_rank(x1, 2, 3);
  check_product(op, x1, x2, bias);
  Op::result(y, x1.dtype, x1.shape.with_size(-1, x2.shape[1]));
  op.check_optional(x3, {x1.dtype}, {y.shape});
  if (op.traces()) return;

  y = product(x1->flatten(0, -2), x2, bias).view(plain(y.shape));
  if (x3.present()) y->add_(*x3);
  hccl::all_reduce(*find_group(op, hcom), {*y}, {}, kInOrder);
}

int64_t local_flops(const Arguments& given) {
  return product_flops(given.at(0).toTensor(), given.tensor("x2"));
}

}  // namespace

const Operator kAllGatherMm({
    .schema = "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? "
              "bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, bool "
              "gather_output=True, int comm_turn=0, ScalarType? output_dtype=None, str? "
              "comm_mode=None) -> (Tensor, Tensor)",
    .summary = "`all_gather(self) @ x2 + bias`, and the gathered rows.",
    .examples = "half(n, 256), half(256, 8), hcom, 2",
    .body = all_gather_mm,
    .unsupported = "x1_scale x2_scale gather_index comm_turn",
    .sharding = {"gathered_product"},
    .flops =
        [](const Arguments& given) { return local_flops(given) * given["world_size"].toInt(); },
});

const Operator kMmReduceScatter({
    .schema = "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, str "
              "reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, "
              "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor",
    .summary = "`reduce_scatter(self @ x2 + bias)`.",
    .examples = "half(2 * n, 256), half(256, 8), hcom, 2",
    .body = mm_reduce_scatter,
    .unsupported = "x1_scale x2_scale comm_turn",
    .sharding = {"scattered_product"},
    .flops = local_flops,
});

const Operator kMmAllReduce({
    .schema =
        "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', Tensor? "
        "bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? x3=None, "
        "Tensor? dequant_scale=None, Tensor? pertoken_scale=None, Tensor? comm_quant_scale_1=None, "
        "Tensor? comm_quant_scale_2=None, int antiquant_group_size=0, int comm_turn=0) -> Tensor",
    .summary = "`all_reduce(x1 @ x2 + bias + x3)`.",
    .examples = "half(n, 256), half(256, 8), hcom",
    .body = mm_all_reduce,
    .unsupported = "antiquant_scale antiquant_offset dequant_scale pertoken_scale "
                   "comm_quant_scale_1 comm_quant_scale_2 antiquant_group_size comm_turn",
    .sharding = {"reduced_product"},
    .flops = local_flops,
});

}  // namespace anynpu::backend::collective
