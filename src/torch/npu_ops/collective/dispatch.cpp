// Sends tokens to the ranks of their experts.

#include <ATen/ops/arange.h>

#include "ops/core/limits.h"
#include "ops/quant/dynamic_quant.h"
#include "torch/npu_ops/collective/routes.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/options.h"

namespace anynpu::backend::collective {
namespace {

constexpr int64_t kPerTokenMode = 2, kMxMode = 4;
// Ascend keeps this many words for each row. Ours has only what the first version's index has.
constexpr int64_t kAssistWords = 128;

struct Dispatched {
  Out rows, row_scales, index, expert_counts, rank_ends, tp_counts, weights;
};

// How rows are quantised on their way.
struct Encoding {
  Encoding(Op& op, In x, const Placement& p, bool is_v2)
      : mode(op.arguments()["quant_mode"].toInt()), scales(op.tensor("scales")), dtype(x.dtype) {
    const MaybeInt named = op.arguments()["y_dtype"].toOptional<int64_t>();
    const bool on_950 = is_v2 && ops::chip_is(k950);
    op.unsupported("quant_mode", mode != 0 && mode != kPerTokenMode && !(on_950 && mode == kMxMode),
                   on_950 ? "unless it is 0, 2 or 4" : "unless it is 0 or 2");
    if (x.dtype == kInt32) {
      op.check_chip(kA2);
      op.check(mode == 0, "quant_mode must be 0 for packed int4, got ", mode);
      op.check_tensor(scales, {kFloat32}, {{p.tokens}});
    } else {
      op.unsupported("scales", scales.present() && mode != kPerTokenMode, "unless quant_mode is 2");
      op.check_optional(scales, {kFloat32}, {{p.shared + p.routed, x.shape[1]}});
    }
    if (mode == kMxMode) {
      dtype = op.check_dtype_named("y_dtype", named, kUndefined, kMxElements);
    } else if (mode == kPerTokenMode && on_950) {
      dtype = op.check_dtype_named("y_dtype", named, kInt8, {kInt8, kFloat8E4M3, kFloat8E5M2});
    } else {
      if (mode == kPerTokenMode) dtype = kInt8;
      op.check_dtype_named("y_dtype", named, dtype, {dtype});
    }
  }

  int64_t mode;
  Arg scales;
  DType dtype;
};

// Each sender's smoothing scales for this rank's experts, a row for each key.
Tensor smoothing_by_key(const Tensor& scales, const Placement& p, const Routes& routes) {
  const Tensor table = scales.new_empty({p.own_experts(), p.ranks, scales.size(1)});
  Tensors sent;
  for (int64_t rank = 0; rank < p.ranks; ++rank) {
    sent.push_back(
        rank < p.shared_ranks
            ? scales.narrow(0, rank / p.ranks_per_shared(), 1)
            : scales.narrow(0, p.shared + ((rank - p.shared_ranks) * p.per_rank), p.per_rank));
  }
  hccl::all_to_all(*routes.group, table.unbind(1), sent, in_order());
  return table.flatten(0, 1);
}

void declare(const Op& op, const Placement& p, const Encoding& encoding, Size width, bool is_v2,
             const Dispatched& out) {
  const Size rows = p.capacity(), choices = p.tokens * p.topk;
  declare_codes(op, out.rows, {rows, width}, encoding.dtype);
  if (encoding.mode == kMxMode) {
    Op::result(out.row_scales, kUInt8, {rows, (width + 63) / 64 * 2});
  } else {
    Op::result(out.row_scales, kFloat32, {rows});
  }
  Op::result(out.index, kInt32, {is_v2 ? max(choices, rows * kAssistWords) : choices});
  Op::result(out.expert_counts, kInt64, {p.own_experts()});
  // Ascend's layered algorithm keeps more behind the counts, for each machine of 8 ranks.
  const bool has_tail =
      op.arguments().given("expert_scales") && !(is_v2 && (settings().chip.family & k950) != 0);
  const Size tail = p.most_tokens * p.ranks * p.topk * (has_tail ? 2 * (p.ranks / 8) : 0);
  Op::result(out.rank_ends, kInt32, {tail + (p.own_experts() * p.ranks)});
  Op::result(out.tp_counts, kInt32, {op.arguments()["tp_world_size"].toInt()});
  Op::result(out.weights, kFloat32, {rows});
}

// Gives a declared result these values, and zeros after them.
void fill_front(Out out, const Tensor& like, const Tensor& values = {}) {
  out = like.new_zeros(plain(out.shape), to_scalar_type(out.dtype));
  if (values.defined()) out->narrow(0, 0, values.numel()).copy_(values);
}

void dispatch(Op& op, bool is_v2, const Dispatched& out) {
  const Arg x = op.tensor("x"), weights = op.tensor("expert_scales");
  op.check_tensor(x, {kFloat16, kBFloat16, is_v2 ? kInt32 : kFloat16});
  op.check_rank(x, 2);
  const Placement p(op, x.shape[1]);
  op.check_shape(x, {p.tokens, x.shape[1]});
  op.check_optional(weights, {kFloat32}, {p.ids.shape});
  const int64_t gives_sizes = op.arguments()["expert_token_nums_type"].toInt();
  op.check_between("expert_token_nums_type", gives_sizes, 0, 1);
  const Encoding encoding(op, x, p, is_v2);
  declare(op, p, encoding, x.shape[1], is_v2, out);
  if (op.traces()) return;

  const Routes routes(op, p, x.shape[1]);
  const int64_t capacity = p.capacity(), choices = routes.arrives.size(1);
  const Tensor chosen = routes.order.narrow(0, 0, capacity), tokens = chosen.div(choices, "floor");
  const Tensor is_spare = at::arange(capacity, chosen.options()).ge(routes.ends[-1]).unsqueeze(1);
  const auto arriving = [&](const Tensor& all, const Tensor& positions) {
    return all.index_select(0, positions).masked_fill_(is_spare, 0);
  };

  Tensor rows = arriving(routes.gather(*x), tokens);
  const Arg& scales = encoding.scales;
  if (encoding.mode == kMxMode) {
    const Tensors encoded = call_operator(
        "npu_dynamic_mx_quant", {{"input", rows}, {"dst_type", op.arguments()["y_dtype"]}});
    out.rows = encoded[0];
    out.row_scales = encoded[1].view(at::kByte);
  } else if (encoding.mode == kPerTokenMode) {
    if (scales.present()) {
      const Tensor table = smoothing_by_key(*scales, p, routes);
      rows = arriving(table, routes.keys.narrow(0, 0, capacity).clamp_max(table.size(0) - 1))
                 .mul_(rows);
    }
    ops::quantize_rows_to(op, op.dense("x", rows), {}, {}, encoding.dtype, 0, out.rows,
                          out.row_scales);
  } else {
    out.rows = rows;
    fill_front(out.row_scales, rows);
    if (scales.present()) out.row_scales = arriving(routes.gather(scales->unsqueeze(1)), tokens);
  }

  fill_front(out.index, rows, routes.places_in_experts());
  const Tensor expert_ends = routes.ends.view({p.own_experts(), p.ranks}).select(1, -1);
  out.expert_counts =
      gives_sizes != 0 ? expert_ends.diff(1, 0, expert_ends.new_zeros({1})) : expert_ends;
  fill_front(out.rank_ends, rows, routes.ends);
  fill_front(out.tp_counts, rows, out.tp_counts.shape.empty() ? Tensor() : routes.ends[-1]);
  fill_front(out.weights, rows);
  if (weights.present()) {
    out.weights = arriving(routes.gather_weights(*weights).view({routes.order.numel(), 1}), chosen);
  }
  routes.check_data(op, p);
}

template <bool kIsV2>
void dispatch_tokens(Op& op, Out rows, Out row_scales, Out index, Out expert_counts, Out rank_ends,
                     Out tp_counts, Out weights) {
  dispatch(op, kIsV2, {rows, row_scales, index, expert_counts, rank_ends, tp_counts, weights});
}

constexpr std::string_view kDispatchExamples =
    "half(n, 1024), full(n, 8).argsort(1)[:, :2].int(), hcom, 2, 0, 8\nhalf(n, 1024), full(n, "
    "8).argsort(1)[:, :2].int(), hcom, 2, 0, 8, scales=full(8, 1024), quant_mode=2";

}  // namespace

const Operator kMoeDispatch({
    .schema =
        "npu_moe_distribute_dispatch(Tensor x, Tensor expert_ids, str group_ep, int "
        "ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, Tensor? "
        "x_active_mask=None, Tensor? expert_scales=None, str group_tp=\"\", int "
        "tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, "
        "int shared_expert_rank_num=0, int quant_mode=0, int global_bs=0, int "
        "expert_token_nums_type=1) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    .summary =
        "Sends each token to its experts' ranks. Gives the rows that arrive, by expert and "
        "then by rank, with zeros after them; their scales, for `quant_mode=2`; an index for "
        "combine; the rows of each expert; their ends for each expert and rank; their total; "
        "and their `expert_scales`.",
    .examples = kDispatchExamples,
    .body = dispatch_tokens<false>,
    .chips = kA2 | kA3 | k950,
    .unsupported = "tp_rank_id expert_shard_type",
    .hints = "group_tp",
});

const Operator kMoeDispatchV2({
    .schema =
        "npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, str group_ep, int "
        "ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, Tensor? "
        "x_active_mask=None, Tensor? expert_scales=None, Tensor? elastic_info=None, Tensor? "
        "performance_info=None, str group_tp=\"\", int tp_world_size=0, int tp_rank_id=0, int "
        "expert_shard_type=0, int shared_expert_num=1, int shared_expert_rank_num=0, int "
        "quant_mode=0, int global_bs=0, int expert_token_nums_type=1, str comm_alg=\"\", int "
        "zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0, int? y_dtype=None, "
        "int? x_dtype=None, int? scales_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, "
        "Tensor, Tensor, Tensor)",
    .summary =
        "`npu_moe_distribute_dispatch` with a longer index, and with zero, copy and constant "
        "experts, whose tokens stay. A2 also sends packed int4 with its `scales`. The 950 "
        "also quantises to float8, for each token or with `quant_mode=4` as MX.",
    .examples = kDispatchExamples,
    .body = dispatch_tokens<true>,
    .chips = kA2 | kA3 | k950,
    .unsupported =
        "elastic_info performance_info tp_rank_id expert_shard_type x_dtype scales_dtype",
    .hints = "group_tp",
});

}  // namespace anynpu::backend::collective
