// The products of tensor parallelism, each with its collective.

#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/npu_ops/collective/group.h"
#include "torch/npu_ops/collective/local_product.h"
#include "torch/npu_ops/core/flops.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::collective {
namespace {

constexpr LocalProduct::Names kShardedNames{"self", "x1_scale", "x2_scale"};

// The operators named `base` and those named `quant` differ in how they choose the result's dtype.
enum class Edition : uint8_t { kBase, kQuant };

// For the operators that gather or scatter rows. Returns the dtype of the result.
DType check_sharded(const Op& op, const LocalProduct& product, int64_t ranks, Edition edition) {
  op.check_between("world_size", ranks, 1, INT32_MAX);
  const bool is_power = ranks >= 2 && (ranks & (ranks - 1)) == 0;
  if (edition == Edition::kQuant) {
    op.check(is_power && ranks <= 64, "world_size should be in [2, 4, 8, 16, 32, 64], got ", ranks);
    return product.check_result("y_dtype", kUndefined);
  }
  const int64_t most_ranks = (settings().chip.family & (kA3 | k950)) != 0 ? 32 : 8;
  const Size inner = product.x1().shape[1];
  op.limit(rules::kHcclMatmulForm, is_power && ranks <= most_ranks && inner >= 256 && inner < 65535,
           "got an inner axis of ", inner, " and ", ranks, " ranks");
  const bool is_packed = product.x2_scale().dtype == kInt64;
  return product.check_result("output_dtype", is_packed ? kFloat16 : kBFloat16);
}

void check_sum(const Op& op) {
  op.check_choice("reduce_op", op.arguments()["reduce_op"].toStringView(), {"sum"});
}

void gather_and_multiply(Op& op, Edition edition, Out y, Out gathered) {
  const LocalProduct product(op, kShardedNames, 2);
  const Arg& x1 = product.x1();
  const Arg& scale = product.x1_scale();
  const int64_t ranks = op.arguments()["world_size"].toInt();
  const DType result = check_sharded(op, product, ranks, edition);
  // A scale for the whole tensor is the same on all ranks. Others go with their rows.
  const bool gathers_scale = scale.present() && (scale.rank() > 1 || scale.numel() == x1.shape[0]);
  op.check(!gathers_scale || scale.rank() > 0, "x1_scale must have an axis");
  op.check(!gathers_scale || scale.shape[0] == x1.shape[0] || scale.shape[0] * 128 == x1.shape[0],
           "x1_scale must have an entry for each row of self or each 128, got shapes ", scale.shape,
           " and ", x1.shape);
  const bool gives_rows = op.arguments()["gather_output"].toBool();
  const Shape all{x1.shape[0] * ranks, x1.shape[1]};
  Op::result(y, result, all.with_size(1, product.columns()));
  Op::result(gathered, x1.dtype, gives_rows ? all : Shape{0});
  if (op.traces()) return;

  const auto group = find_group(op, "hcom", "world_size");
  const Tensor rows = gather_rows(*group, *x1);
  y = product.of(rows, gathers_scale ? gather_rows(*group, *scale) : *scale, result);
  if (gives_rows) gathered = rows;
}

void multiply_and_scatter(Op& op, Edition edition, Out y) {
  check_sum(op);
  const LocalProduct product(op, kShardedNames, 2);
  const Arg& x1 = product.x1();
  const int64_t ranks = op.arguments()["world_size"].toInt();
  const DType result = check_sharded(op, product, ranks, edition);
  op.check(x1.shape[0] % ranks == 0, "the rows of x1 must divide among ", ranks,
           " ranks, got shape ", x1.shape);
  Op::result(y, result, {x1.shape[0] / ranks, product.columns()});
  if (op.traces()) return;

  const auto group = find_group(op, "hcom", "world_size");
  y = scatter_sums(*group, product.of(*x1, *product.x1_scale(), result));
}

void all_gather_mm(Op& op, Out y, Out gathered) {
  gather_and_multiply(op, Edition::kBase, y, gathered);
}

void all_gather_quant_mm(Op& op, Out y, Out gathered, Out /*amax*/) {
  gather_and_multiply(op, Edition::kQuant, y, gathered);
}

void mm_reduce_scatter(Op& op, Out y) { multiply_and_scatter(op, Edition::kBase, y); }

void quant_mm_reduce_scatter(Op& op, Out y, Out /*amax*/) {
  multiply_and_scatter(op, Edition::kQuant, y);
}

void mm_all_reduce(Op& op, Out y) {
  check_sum(op);
  const LocalProduct product(op, {"x1", "pertoken_scale", "dequant_scale"}, 3);
  const Arg& x1 = product.x1();
  const Arg x3 = op.tensor("x3");
  const DType usual = product.x2_scale().dtype == kBFloat16 ? kBFloat16 : kFloat16;
  const DType result = product.check_result("y_dtype", usual);
  op.no_effect("y_dtype", x1.dtype == kInt8 && !op.arguments().given("x1_dtype") && result != usual,
               "with int8, where dequant_scale decides");
  Op::result(y, result, x1.shape.with_size(-1, product.columns()));
  op.check_optional(x3, {result}, {y.shape});
  if (op.traces()) return;

  const auto group = find_group(op, "hcom");
  y = product.of(x1->flatten(0, -2), *product.x1_scale(), result).view(plain(y.shape));
  if (x3.present()) y->add_(*x3);
  hccl::all_reduce(*group, {*y}, {}, in_order());
}

int64_t local_flops(const Arguments& given) {
  return product_flops(given.at(0).toTensor(), given.tensor("x2"));
}

int64_t gathered_flops(const Arguments& given) {
  return local_flops(given) * given["world_size"].toInt();
}

constexpr const char* kQuantOptions =
    "int[]? group_sizes=None, bool amax_output=False, int? y_dtype=None, int? x1_dtype=None, int? "
    "x2_dtype=None, int? x1_scale_dtype=None, int? x2_scale_dtype=None, str? comm_mode=None)";

}  // namespace

const Operator kAllGatherMm({
    .schema = "npu_all_gather_base_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? "
              "bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, int gather_index=0, bool "
              "gather_output=True, int comm_turn=0, ScalarType? output_dtype=None, str? "
              "comm_mode=None) -> (Tensor, Tensor)",
    .summary = "`all_gather(self) @ x2 + bias`, and the gathered rows. int8 sums are multiplied by "
               "the scales of their row and column.",
    .examples = "half(n, 256), half(256, 8), hcom, 2\nint8(n, 256), int8(256, 8), hcom, 2, "
                "x1_scale=full(n, 1), x2_scale=full(1, 8), comm_mode='aiv'",
    .body = all_gather_mm,
    .unsupported = "gather_index comm_turn",
    .sharding = {"gathered_product"},
    .flops = gathered_flops,
});

const Operator kAllGatherQuantMm({
    .schema =
        {"npu_all_gather_quant_mm(Tensor self, Tensor x2, str hcom, int world_size, *, Tensor? "
         "bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? quant_scale=None, "
         "int block_size=0, int gather_index=0, bool gather_output=True, int comm_turn=0, ",
         kQuantOptions, " -> (Tensor, Tensor, Tensor)"},
    .summary = "`npu_all_gather_base_mm`, also for the types and scales of `npu_quant_matmul`. A "
               "scale for the whole of `self` is not gathered. The last result is None.",
    .examples = "half(n, 256), half(256, 8), hcom, 2\nint8(n, 256), int8(256, 8), hcom, 2, "
                "x1_scale=full(n, 1), x2_scale=full(1, 8), y_dtype=torch.float16",
    .body = all_gather_quant_mm,
    .chips = kA2 | kA3 | k950,
    .unsupported = "quant_scale block_size gather_index comm_turn amax_output",
    .flops = gathered_flops,
});

const Operator kMmReduceScatter({
    .schema = "npu_mm_reduce_scatter_base(Tensor self, Tensor x2, str hcom, int world_size, *, str "
              "reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, "
              "int comm_turn=0, ScalarType? output_dtype=None, str? comm_mode=None) -> Tensor",
    .summary =
        "`reduce_scatter(self @ x2 + bias)`. int8 sums are first multiplied by the scales of "
        "their row and column.",
    .examples = "half(2 * n, 256), half(256, 8), hcom, 2\nint8(2 * n, 256), int8(256, 8), hcom, 2, "
                "x1_scale=full(2 * n, 1), x2_scale=full(1, 8), comm_mode='aiv'",
    .body = mm_reduce_scatter,
    .unsupported = "comm_turn",
    .sharding = {"scattered_product"},
    .flops = local_flops,
});

const Operator kQuantMmReduceScatter({
    .schema =
        {"npu_quant_mm_reduce_scatter(Tensor self, Tensor x2, str hcom, int world_size, *, str "
         "reduce_op='sum', Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, "
         "Tensor? quant_scale=None, int block_size=0, int comm_turn=0, ",
         kQuantOptions, " -> (Tensor, Tensor)"},
    .summary = "`npu_mm_reduce_scatter_base`, also for the types and scales of `npu_quant_matmul`. "
               "The last result is None.",
    .examples = "half(2 * n, 256), half(256, 8), hcom, 2\nint8(2 * n, 256), int8(256, 8), hcom, 2, "
                "x1_scale=full(2 * n, 1), x2_scale=full(1, 8), y_dtype=torch.float16",
    .body = quant_mm_reduce_scatter,
    .chips = kA2 | kA3 | k950,
    .unsupported = "quant_scale block_size comm_turn amax_output",
    .flops = local_flops,
});

const Operator kMmAllReduce({
    .schema =
        "npu_mm_all_reduce_base(Tensor x1, Tensor x2, str hcom, *, str reduce_op='sum', Tensor? "
        "bias=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? x3=None, "
        "Tensor? dequant_scale=None, Tensor? pertoken_scale=None, Tensor? comm_quant_scale_1=None, "
        "Tensor? comm_quant_scale_2=None, int antiquant_group_size=0, int comm_turn=0, int[]? "
        "group_sizes=None, int? y_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? "
        "dequant_scale_dtype=None, int? pertoken_scale_dtype=None, int comm_quant_mode=0, str? "
        "comm_mode=None) -> Tensor",
    .summary =
        "`all_reduce(x1 @ x2 + bias + x3)`. With `antiquant_scale` the product is that of "
        "`npu_weight_quant_batchmatmul`, and with `dequant_scale` that of `npu_quant_matmul`.",
    .examples = "half(n, 256), half(256, 8), hcom\nhalf(n, 256), int8(256, 8), hcom, "
                "antiquant_scale=half(8)\nint8(n, 256), int8(256, 8), hcom, dequant_scale=full(8), "
                "pertoken_scale=full(n)",
    .body = mm_all_reduce,
    .unsupported = "comm_quant_scale_1 comm_quant_scale_2 comm_turn comm_quant_mode",
    .sharding = {"reduced_product"},
    .flops = local_flops,
});

}  // namespace anynpu::backend::collective
