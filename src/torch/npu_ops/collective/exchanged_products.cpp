// The products of sequence parallelism: an all-to-all trades the ranks' shares of the rows for
// shares of the columns, before the product or after it.

#include "ops/quant/dynamic_quant.h"
#include "torch/npu_ops/collective/group.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/matmul/coded.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::collective {
namespace {

using matmul::check_real_dtype;
using matmul::Coded;

// The values of x1_quant_mode and x2_quant_mode.
constexpr int64_t kByChannel = 2, kByToken = 3, kByMxBlock = 6, kDynamicByToken = 7;

enum class Trade : uint8_t { kRowsForColumns, kColumnsForRows };

class Exchange {
 public:
  Exchange(Op& op, Trade trade)
      : x1(op.tensor("x1")),
        x2(op.tensor("x2")),
        bias(op.tensor("bias")),
        op_(op),
        ranks_(op.arguments()["world_size"].toInt()),
        split_(trade == Trade::kRowsForColumns ? 0 : 1) {
    op.check_rank(x1, 2);
    op.check_rank(x2, 2);
    op.check(ranks_ == 2 || ranks_ == 4 || ranks_ == 8 || ranks_ == 16,
             "The world_size should be in [2, 4, 8, 16], but the actual value is ", ranks_);
    const std::array<int64_t, 2> axes{split_ - 2, -1 - split_};
    matmul::check_order(op, "all2all_axes", op.integers("all2all_axes"), axes, axes);
    check_comm_mode(op);
  }

  Shape check_traded(const Shape& matrix) const {
    op_.check(matrix[split_] % ranks_ == 0, "the ", matrix[split_],
              split_ == 0 ? " rows of x1" : " columns of x2", " should be divisible by world_size ",
              ranks_);
    return matrix.with_size(split_, matrix[split_] / ranks_)
        .with_size(1 - split_, matrix[1 - split_] * ranks_);
  }

  Tensor trade(const Tensor& matrix) const {
    const auto group = find_group(op_, "hcom", "world_size");
    const Tensor parts = matrix.unflatten(split_, {ranks_, matrix.size(split_) / ranks_});
    const Tensor sent = parts.movedim(split_, 0).contiguous(), got = sent.new_empty(sent.sizes());
    hccl::all_to_all_single(*group, got, sent, {}, {}, in_order(c10::str("parts ", sent.sizes())));
    return split_ == 0 ? got.transpose(0, 1).flatten(1) : got.flatten(0, 1);
  }

  // For 16-bit floats, and rows of this width. Returns N.
  Size check_floats(Size width) const {
    op_.check_tensor(x1, kHalves);
    op_.check_tensor(x2, {x1.dtype}, {{width, x2.shape[1]}});
    op_.check_optional(bias, {x1.dtype, kFloat32}, {{x2.shape[1]}});
    return x2.shape[1];
  }
  Tensor multiply_floats(const Tensor& rows) const {
    return matmul::Layer{*x2, *bias}.apply(rows, x1.dtype);
  }

  // The side of x2, with its scales, of which `mx` says what they must be.
  Coded check_codes(bool mx) const {
    const DType dtype = check_real_dtype(op_, x2, "x2_dtype");
    op_.unsupported("x2", dtype == kInt8 || dtype == kInt32, "as integers");
    Coded side(op_, Coded::Side::kRight, x2, dtype);
    set_scale(side, "x2_scale", mx);
    op_.unsupported("bias", mx && bias.present(), "with MX scales");
    op_.check_optional(bias, {kFloat32}, {{side.breadth()}});
    for (const auto& [name, none] : {std::pair("common_quant_mode", 0), {"comm_quant_dtype", -1}}) {
      op_.unsupported(name, number(name, none) != none);
    }
    return side;
  }
  void set_scale(Coded& side, std::string_view argument, bool mx) const {
    const auto [m, n, k] = matmul::check_group_sizes(op_, op_.integers("group_sizes"));
    const Arg scale = op_.tensor(argument);
    const DType dtype = check_real_dtype(op_, scale, concat(argument, "_dtype"));
    op_.check(scale.present(), argument, " must be a tensor, got None");
    op_.check_dtype(argument, dtype, {mx ? kFloat8E8M0 : kFloat32});
    if (!mx) op_.check_shape(scale, {side.breadth()});
    side.set_scale(op_, scale, dtype, argument == "x1_scale" ? m : n, k);
  }
  DType check_result() const {
    const MaybeInt wanted = op_.arguments()["y_dtype"].toOptional<int64_t>();
    return op_.check_dtype_named("y_dtype", wanted == -1 ? MaybeInt() : wanted, kFloat32, kFloats);
  }
  // The bias is added before the scales multiply.
  Tensor multiply_codes(const Coded& left, const Coded& right) const {
    const Tensor y = matmul::multiply_coded(op_, left, right);
    return bias.present() ? y.addcmul_(left.outer_scale(), right.outer_scale().mul(*bias)) : y;
  }

  int64_t number(std::string_view argument, int64_t fallback) const {
    return op_.arguments()[argument].toOptional<int64_t>().value_or(fallback);
  }

  Arg x1, x2, bias;

 private:
  Op& op_;
  int64_t ranks_;
  int64_t split_;  // The axis that the ranks share out.
};

void trade_and_multiply(Op& op, Out y, Out traded) {
  const Exchange exchange(op, Trade::kRowsForColumns);
  const Shape shape = exchange.check_traded(exchange.x1.shape);
  const bool gives_rows = op.arguments()["all2all_out_flag"].toBool();
  Op::result(y, exchange.x1.dtype, shape.with_size(1, exchange.check_floats(shape[1])));
  if (gives_rows) Op::result(traded, exchange.x1.dtype, shape);
  if (op.traces()) return;

  const Tensor rows = exchange.trade(*exchange.x1);
  y = exchange.multiply_floats(rows);
  if (gives_rows) traded = rows;
}

void multiply_and_trade(Op& op, Out y) {
  const Exchange exchange(op, Trade::kColumnsForRows);
  In x1 = exchange.x1;
  Op::result(y, x1.dtype, exchange.check_traded({x1.shape[0], exchange.check_floats(x1.shape[1])}));
  if (!op.traces()) y = exchange.trade(exchange.multiply_floats(*x1));
}

void trade_and_multiply_codes(Op& op, Out y, Out traded) {
  const Exchange exchange(op, Trade::kRowsForColumns);
  In x1 = exchange.x1;
  op.unsupported("x1_quant_mode",
                 exchange.number("x1_quant_mode", kDynamicByToken) != kDynamicByToken,
                 "other than 7");
  op.unsupported("x2_quant_mode", exchange.number("x2_quant_mode", kByChannel) != kByChannel,
                 "other than 2");
  op.check_tensor(x1, kHalves);
  matmul::check_own_dtype(op, x1, "x1_dtype");
  const Shape shape = exchange.check_traded(x1.shape);
  const Coded right = exchange.check_codes(/*mx=*/false);
  op.check(right.depth() == shape[1], "x2 must have the ", shape[1],
           " rows that the exchanged x1 has columns, got ", exchange.x2);
  const DType dtype =
      check_code_dtype(op, "x1_quant_dtype", kFloat8E5M2, {kFloat8E4M3, kFloat8E5M2});
  const bool gives_rows = op.arguments()["all2all_out_flag"].toBool();
  Op::result(y, exchange.check_result(), shape.with_size(1, right.breadth()));
  if (gives_rows) Op::result(traded, x1.dtype, shape);
  if (op.traces()) return;

  const Tensor rows = exchange.trade(*x1);
  ops::Tensor codes, scales;
  ops::quantize_rows_to(op, op.dense("x1", rows), {}, {}, dtype, 0, codes, scales);
  Coded left(op, Coded::Side::kLeft, op.describe("x1", op.made(codes)), dtype);
  left.set_scale(op, op.describe("x1_scale", op.made(scales)), kFloat32);
  y = exchange.multiply_codes(left, right);
  if (gives_rows) traded = rows;
}

void multiply_codes_and_trade(Op& op, Out y) {
  const Exchange exchange(op, Trade::kColumnsForRows);
  const int64_t left_mode = exchange.number("x1_quant_mode", kByToken);
  const int64_t right_mode = exchange.number("x2_quant_mode", kByChannel);
  const bool mx = left_mode == kByMxBlock && right_mode == kByMxBlock;
  op.unsupported("x1_quant_mode", !mx && (left_mode != kByToken || right_mode != kByChannel),
                 "with this x2_quant_mode: they may be 3 and 2, or both 6");
  const Coded right = exchange.check_codes(mx);
  Coded left(op, Coded::Side::kLeft, exchange.x1, check_real_dtype(op, exchange.x1, "x1_dtype"));
  exchange.set_scale(left, "x1_scale", mx);
  matmul::check_depths(op, left, right);
  Op::result(y, exchange.check_result(), exchange.check_traded({left.breadth(), right.breadth()}));
  if (op.traces()) return;

  y = exchange.trade(exchange.multiply_codes(left, right).to(to_scalar_type(y.dtype)));
}

constexpr const char* kTradedScales =
    "Tensor? bias=None, Tensor? x1_scale=None, Tensor? x2_scale=None, Tensor? common_scale=None, "
    "Tensor? x1_offset=None, Tensor? x2_offset=None, int? x1_quant_mode=None, int? "
    "x2_quant_mode=None, int? common_quant_mode=None, int[]? group_sizes=None, int[]? "
    "all2all_axes=None, int? comm_quant_dtype=None, ";

}  // namespace

const Operator kAllToAllMatmul({
    .schema = "npu_all_to_all_matmul(Tensor x1, Tensor x2, str hcom, int world_size, Tensor? "
              "bias=None, int[]? all2all_axes=None, bool all2all_out_flag=True, str? "
              "comm_mode=None) -> (Tensor, Tensor)",
    .summary = "Puts this rank's share of the rows of every rank's `x1` side by side, and gives "
               "that `@ x2 + bias`, and those rows.",
    .examples = "half(2 * n, 16), half(32, 8), hcom, 2",
    .body = trade_and_multiply,
    .chips = kA3 | k950,
});

const Operator kMatmulAllToAll({
    .schema = "npu_matmul_all_to_all(Tensor x1, Tensor x2, str hcom, int world_size, Tensor? "
              "bias=None, int[]? all2all_axes=None, str? comm_mode=None) -> Tensor",
    .summary = "This rank's share of the columns of every rank's `x1 @ x2 + bias`, one below the "
               "other.",
    .examples = "half(n, 16), half(16, 8), hcom, 2",
    .body = multiply_and_trade,
    .chips = kA3 | k950,
});

const Operator kAllToAllQuantMatmul({
    .schema =
        {"npu_all_to_all_quant_matmul(Tensor x1, Tensor x2, str hcom, int world_size, *, bool "
         "all2all_out_flag=True, ",
         kTradedScales,
         "int? x1_quant_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? "
         "x1_scale_dtype=None, int? x2_scale_dtype=None, int? output_scale_dtype=None, int? "
         "comm_scale_dtype=None, int? y_dtype=None, str? comm_mode=None) -> (Tensor, Tensor)"},
    .summary =
        "`npu_all_to_all_matmul` with a narrow float `x2`. The rows that arrive are quantised "
        "to float8, and give `(codes @ x2 + bias) * their scales * x2_scale`.",
    .examples = "half(2 * n, 16), fp8(32, 8), hcom, 2, x2_scale=full(8)",
    .body = trade_and_multiply_codes,
    .chips = k950,
    .unsupported = "x1_scale common_scale x1_offset x2_offset x1_scale_dtype output_scale_dtype "
                   "comm_scale_dtype",
});

const Operator kQuantMatmulAllToAll({
    .schema =
        {"npu_quant_matmul_all_to_all(Tensor x1, Tensor x2, str hcom, int world_size, ",
         kTradedScales,
         "int? x1_dtype=None, int? x2_dtype=None, int? x1_scale_dtype=None, int? "
         "x2_scale_dtype=None, int? output_scale_dtype=None, int? comm_scale_dtype=None, int? "
         "y_dtype=None, str? comm_mode=None) -> Tensor"},
    .summary =
        "`npu_matmul_all_to_all` of narrow floats: `(x1 @ x2 + bias) * x1_scale * x2_scale`, "
        "or with MX scales if both modes are 6.",
    .examples = "fp8(n, 16), fp8(16, 8), hcom, 2, x1_scale=full(n), x2_scale=full(8)",
    .body = multiply_codes_and_trade,
    .chips = k950,
    .unsupported = "common_scale x1_offset x2_offset output_scale_dtype comm_scale_dtype",
});

}  // namespace anynpu::backend::collective
