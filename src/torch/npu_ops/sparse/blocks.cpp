// Block-sparse attention: each block of queries attends to a copy of the keys that it selects.

#include "runtime/rule_table.h"
#include "torch/graph/graph.h"
#include "torch/npu_ops/attention/arguments.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/sparse/tiles.h"

namespace anynpu::backend::sparse {
namespace {

using attention::Lengths;

// The plan that both directions share.
class BlockSparse {
 public:
  explicit BlockSparse(Op& op) : op_(op), layout_(check_layouts()) {
    op.check_tensor(query_, kHalves);
    op.check(key_.dtype == query_.dtype && value_.dtype == query_.dtype,
             "query, key, value must have the same dtype, got ", query_.dtype, ", ", key_.dtype,
             " and ", value_.dtype);
    queries_ = layout_.check(op, query_, layout_.heads_of(op, query_, 1));
    keys_ = layout_.check(op, key_, op.arguments()["num_key_value_heads"].toInt());
    op.check_shape(value_, key_.shape);
    attention::check_operands(op, queries_, keys_, keys_);
    rows_ = check_lengths("actual_seq_lengths", queries_);
    columns_ = check_lengths("actual_seq_lengths_kv", keys_);
    op.check(
        op.arguments().given("actual_seq_lengths") == op.arguments().given("actual_seq_lengths_kv"),
        "actual_seq_lengths and actual_seq_lengths_kv must be given together");
    check_mask(attention::check_scores(op, rows_, columns_, queries_[1]));
  }

  const Arg& query() const { return query_; }
  const Arg& key() const { return key_; }
  Shape logsumexp_shape() const { return query_.shape.with_size(-1, 1); }

  Tiling tiling() const {
    const bool packed = layout_.packed();
    // Padded sequences all start at 0, each in its own item.
    const auto starts = packed ? std::nullopt : std::optional<int64_t>(0);
    return {.mask = *mask_,
            .block = block_,
            .packed = packed,
            .queries = {queries_[1], queries_[2], rows_.ranges(starts)},
            .keys = {keys_[1], keys_[2], columns_.ranges(starts)},
            .query = query_->contiguous(),
            .key = key_->contiguous(),
            .value = value_->contiguous(),
            .scale = op_.arguments()["scale_value"].toDouble()};
  }

 private:
  std::string check_layouts() const {
    const std::string_view name = op_.arguments()["q_input_layout"].toStringView();
    op_.check_choice("q_input_layout", name, {"TND", "BNSD"});
    op_.check_choice("kv_input_layout", op_.arguments()["kv_input_layout"].toStringView(), {name});
    return std::string(name);
  }

  // They are not cumulative in either layout.
  Lengths check_lengths(std::string_view name, const Shape& heads) const {
    const Sizes given = op_.sizes(name);
    if (layout_.packed()) {
      op_.check(!given.empty(), name, " must be specified when the layout is TND");
      return Lengths::within(op_, name, given, heads[2]);
    }
    if (given.empty()) return {{heads[2]}, heads[0]};
    op_.check(given.size() == heads[0], name, " must have ", heads[0], " entries, got ",
              given.size());
    for (const Size length : given) op_.check_between(name, length, 0, heads[2]);
    return {{given.begin(), given.end()}, heads[0]};
  }

  void check_mask(const Shape& scores) {
    if (!op_.arguments()["block_shape"].isNone()) {
      const Ints shape = op_.integers("block_shape");
      op_.check(shape.size() >= 2, "block_shape must have 2 entries, got ", shape.size());
      for (const int64_t size : shape) op_.check_between("block_shape", size, 1, INT32_MAX);
      block_ = {shape[0], shape[1]};
    }
    const Shape least{scores[0], scores[1], (scores[2] + block_[0] - 1) / block_[0],
                      (scores[3] + block_[1] - 1) / block_[1]};
    op_.check_tensor(mask_, {kInt8, kUInt8, kBool});
    op_.check(mask_.rank() == 4 && mask_.shape.before(2) == least.before(2) &&
                  mask_.shape[2] >= least[2] && mask_.shape[3] >= least[3],
              "block_sparse_mask must have shape ", least, ", got ", mask_.shape);
    op_.limit(rules::kSparseAttentionForm,
              op_.traces() || ((queries_[3] == 64 || queries_[3] == 128) && block_[1] % 128 == 0),
              "got heads of size ", queries_[3], " and blocks of ", block_[1], " keys");
  }

  Op& op_;
  attention::Layout layout_;
  Arg query_ = op_.tensor("query"), key_ = op_.tensor("key"), value_ = op_.tensor("value");
  Arg mask_ = op_.tensor("block_sparse_mask");
  Shape queries_, keys_;
  Lengths rows_, columns_;
  std::array<int64_t, 2> block_{128, 128};
};

// The host reads the mask, so a graph does that at each replay.
void for_each_batch(Op& op, Tiling tiling, std::function<void(const TileBatch&)> visit) {
  auto launch = [tiling = std::move(tiling), visit = std::move(visit), name = op.name()] {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    tiling.for_each_batch(TorchCall(name, tiling.mask), visit);
  };
  if (graph_of(op.stream()) == nullptr) return launch();
  run_at_replay(op.stream(), op.name(), std::move(launch));
}

void block_sparse_attention(Op& op, Out out, Out logsumexp) {
  const BlockSparse plan(op);
  const Arg& query = plan.query();
  const int64_t precision = op.arguments()["inner_precise"].toInt();
  op.check_between("inner_precise", precision, 0, 1);
  op.check_between("softmax_lse_flag",
                   op.arguments()["softmax_lse_flag"].toOptional<int64_t>().value_or(0), 0, 1);
  op.limit(rules::kSparseAttentionForm, precision == 0 || query.dtype == kFloat16,
           "bfloat16 takes only inner_precise=0");
  Op::result(out, query.dtype, query.shape);
  Op::result(logsumexp, kFloat32, plan.logsumexp_shape());
  if (op.traces()) return;

  out = query->new_zeros(query->sizes());
  logsumexp = query->new_full(plain(logsumexp.shape), -attention::kLargest, at::kFloat);
  for_each_batch(op, plan.tiling(),
                 [outs = out->detach(), logs = logsumexp->detach()](const TileBatch& tiles) {
                   const attention::Result result = attention::forward(tiles.problem);
                   tiles.queries.put(outs, result.out);
                   tiles.queries.put(logs, result.statistics.logsumexp());
                 });
}

void block_sparse_attention_grad(Op& op, Out dquery, Out dkey, Out dvalue) {
  const BlockSparse plan(op);
  const Arg &query = plan.query(), &key = plan.key();
  const Arg grad = op.tensor("d_out"), out = op.tensor("attention_out"),
            logsumexp = op.tensor("softmax_lse");
  op.check(query.shape[-1] <= 128, "head_dim must be <= 128, but got ", query.shape[-1]);
  for (const Arg* each : {&grad, &out}) op.check_tensor(*each, {query.dtype}, {query.shape});
  op.check_tensor(logsumexp, {kFloat32}, {plan.logsumexp_shape()});
  Op::result(dquery, query.dtype, query.shape);
  for (Output* each : {&dkey, &dvalue}) Op::result(*each, query.dtype, key.shape);
  if (op.traces()) return;

  op.limit(rules::kSparseAttentionForm, query.shape[-1] == 128,
           "the gradient takes heads of size 128, got ", query);
  dquery = query->new_zeros(query->sizes());
  for (Output* each : {&dkey, &dvalue}) *each = key->new_zeros(key->sizes(), at::kFloat);
  const std::array given{out->contiguous(), logsumexp->contiguous(), grad->contiguous()};
  const std::array sums{dquery->detach(), dkey->detach(), dvalue->detach()};
  for_each_batch(op, plan.tiling(), [given, sums](const TileBatch& tiles) {
    const Tensor logs = tiles.queries.of(given[1]).squeeze(3);
    const attention::Gradients grads =
        attention::backward(tiles.problem, tiles.queries.of(given[0]),
                            {logs, logs.new_ones(logs.sizes())}, tiles.queries.of(given[2]));
    tiles.queries.put(sums[0], grads.query);
    tiles.keys.add(sums[1], grads.key);
    tiles.keys.add(sums[2], grads.value);
  });
}

}  // namespace

const Operator kBlockSparseAttentionGrad({
    .schema = "npu_block_sparse_attention_backward(Tensor d_out, Tensor query, Tensor key, Tensor "
              "value, Tensor attention_out, Tensor softmax_lse, Tensor block_sparse_mask, int[]? "
              "block_shape, int[]? actual_seq_lengths, int[]? actual_seq_lengths_kv, str "
              "q_input_layout, str kv_input_layout, int num_key_value_heads, float scale_value) -> "
              "(Tensor, Tensor, Tensor)",
    .summary = "The gradients of `query`, `key` and `value`.",
    .examples = "*(half(n, 2, 8, 16) for _ in range(5)), full(n, 2, 8, 1), int8(n, 2, 2, 2) % 2, "
                "[4, 4], None, None, 'BNSD', 'BNSD', 2, 0.1",
    .body = block_sparse_attention_grad,
    .chips = kFromA2,
    .base_formats = kAllFamilies,
});

const Operator kBlockSparseAttention({
    .schema = "npu_block_sparse_attention(Tensor query, Tensor key, Tensor value, Tensor "
              "block_sparse_mask, int[] block_shape, *, str q_input_layout='TND', str "
              "kv_input_layout='TND', int num_key_value_heads=1, float scale_value=0.0, int "
              "inner_precise=1, int[]? actual_seq_lengths=None, int[]? actual_seq_lengths_kv=None, "
              "int? softmax_lse_flag=0) -> (Tensor, Tensor)",
    .summary = "Attention to the blocks of scores that the mask sets. Returns the output and the "
               "logsumexp.",
    .examples = "*(half(n, 2, 8, 16).to(torch.float16) for _ in 'qkv'), int8(n, 2, 2, 2) % 2, [4, "
                "4], q_input_layout='BNSD', kv_input_layout='BNSD', num_key_value_heads=2, "
                "scale_value=0.25, softmax_lse_flag=1",
    .body = block_sparse_attention,
    .chips = kFromA2,
    .gradient = {.inputs = "query key value",
                 .saves = "query key value block_sparse_mask 0 1",
                 .formula =
                     [](const Saved& s) {
                       if (!s.given("softmax_lse_flag")) {
                         refuse(
                             rules::kSparseAttentionForm,
                             "npu_block_sparse_attention: the gradient needs softmax_lse_flag=1");
                       }
                       return kBlockSparseAttentionGrad(
                           {s.grad(), s["query"], s["key"], s["value"], s.result(0), s.result(1),
                            s["block_sparse_mask"], s["block_shape"], s["actual_seq_lengths"],
                            s["actual_seq_lengths_kv"], s["q_input_layout"], s["kv_input_layout"],
                            s["num_key_value_heads"], s["scale_value"]});
                     }},
    .base_formats = kAllFamilies,
});

}  // namespace anynpu::backend::sparse
