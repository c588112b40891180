// ATB's attention to a paged cache.

#include "runtime/settings.h"
#include "torch/device/formats.h"
#include "torch/npu_ops/attention/atb.h"
#include "torch/npu_ops/attention/pages.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention::atb {
namespace {

// The plan of them all. Without `seq_len` each sequence has one query, and without `value_cache`
// the values are the keys' first channels.
class PagedPlan {
 public:
  explicit PagedPlan(Op& op) : op_(op) {
    const Shape queries = check_heads(op, query_, heads_, query_);
    const Shape keys = check_cache(key_cache_);
    Shape values = keys;
    if (value_cache_.present()) {
      values = check_cache(value_cache_);
      op.check(key_cache_.shape[0] == value_cache_.shape[0] && keys[2] == values[2],
               "key_cache and value_cache must have the same blocks, got ", key_cache_, " and ",
               value_cache_);
    } else {
      const int64_t size = op.arguments()["mla_vheadsize"].toInt();
      op.check_between("mla_vheadsize", size, 1, keys[3]);
      values = keys.with_size(3, size);
    }
    block_size_ = keys[2];
    value_size_ = values[3];
    const Arg seq_len = op.tensor("seq_len"), context_lens = op.tensor("context_lens");
    rows_ = seq_len.present() ? packed_lengths(op, seq_len, queries[2]) : Lengths{{1}, queries[2]};
    keys_ = {read_lengths(op, context_lens), context_lens.numel()};
    op.check_rank(context_lens, 1);
    check_block_table(op, table_, block_size_, keys_);
    check_scores(op, rows_, keys_, heads_);
    check_out(op, out_, query_, queries, keys, values);
  }

  const Lengths& rows() const { return rows_; }
  const Lengths& keys() const { return keys_; }
  DType dtype() const { return query_.dtype; }
  Tensor out() const { return heads_in(out_, heads_); }

  Problem problem() const {
    const Pages pages(op_, *table_, key_cache_.shape[0], block_size_, keys_);
    const auto gathered = [&](In cache) {
      return pages.gather(is_tiled(cache) ? cache->transpose(1, 2) : *cache, kv_heads_);
    };
    const Tensor key = gathered(key_cache_);
    return {
        .query = heads_in(query_, heads_),
        .key = key,
        .value = value_cache_.present() ? gathered(value_cache_) : key.narrow(3, 0, value_size_),
        .scale = op_.arguments()["scale_value"].toDouble(),
        .sequences = packed_sequences(rows_.ranges(), pages.ranges())};
  }

 private:
  // A fake tensor has no label, and a 310P needs none: there the shape decides.
  bool is_tiled(In cache) const {
    if (!op_.traces() && is_fractal_nz(format_of(*cache))) return true;
    return (op_.traces() || settings().chip.family == k310P) && cache.shape[2] != kv_heads_ &&
           cache.shape[3] == 16;
  }

  // Returns [1, heads, block_size, D].
  Shape check_cache(In cache) const {
    op_.check_tensor(cache, {query_.dtype});
    op_.check_rank(cache, 4);
    const bool tiled = is_tiled(cache);
    const Size width = cache.shape[tiled ? 1 : 2] * cache.shape[3];
    op_.check(kv_heads_ > 0 && !cache.shape.empty() &&
                  (tiled ? width % kv_heads_ == 0 : cache.shape[2] == kv_heads_),
              cache.name, " must be [blocks, block_size, num_kv_heads, D] with ", kv_heads_,
              " heads, got shape ", cache.shape);
    return {1, kv_heads_, cache.shape[tiled ? 2 : 1], width / kv_heads_};
  }

  Op& op_;
  Arg query_ = op_.tensor("query"), key_cache_ = op_.tensor("key_cache");
  Arg value_cache_ = op_.tensor("value_cache"), table_ = op_.tensor("block_table");
  Arg out_ = op_.tensor("out");
  int64_t heads_ = op_.arguments()["num_heads"].toInt();
  int64_t kv_heads_ = op_.arguments()["num_kv_heads"].toInt();
  Size block_size_, value_size_;
  Lengths rows_, keys_;
};

void paged_attention(Op& op) {
  const PagedPlan plan(op);
  if (!op.traces()) plan.out().copy_(forward(plan.problem()).out);
}

// The mask has a row for each query of the batch.
void splitfuse(Op& op) {
  const PagedPlan plan(op);
  const Mask mask(op, op.tensor("mask"), {plan.dtype()});
  op.check(mask.shape()[0] >= plan.rows().total() && mask.shape()[1] >= plan.keys().longest(),
           "mask must be [T, S] with S at least ", plan.keys().longest(), " and T at least ",
           plan.rows().total(), ", got shape ", mask.shape());
  if (op.traces()) return;

  const Problem all = plan.problem();
  const Tensor out = plan.out().zero_();
  for (const auto& [items, rows, keys] : all.sequences) {
    Problem one{.query = all.query.narrow(2, rows.begin, rows.size),
                .key = all.key.narrow(2, keys.begin, keys.size),
                .value = all.value.narrow(2, keys.begin, keys.size),
                .scale = all.scale,
                .sequences = {{items, {0, rows.size}, {0, keys.size}}}};
    mask.apply(rows, keys.size, one);
    out.narrow(2, rows.begin, rows.size).copy_(forward(one).out);
  }
}

void causal_attention(Op& op) {
  const PagedPlan plan(op);
  const Mask mask(op, op.tensor("mask"), kHalves);
  mask.check_compressed(op, std::nullopt);
  if (op.traces()) return;

  Problem problem = plan.problem();
  mask.apply_compressed(op, plan.keys().longest(), problem);
  plan.out().copy_(forward(problem).out);
}

constexpr const char* kPagedArguments =
    "(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads, float "
    "scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out";
constexpr std::string_view kPagedExample =
    "half(n, 2, 16), half(8, 16, 2, 16), half(8, 16, 2, 16), 2, 2, 0.1, ints(8, n, 1), cpu([3] * "
    "n), half(n, 2, 16)";
constexpr const char* kSplitfuseArguments =
    "(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, "
    "Tensor mask, Tensor seq_len, int num_kv_heads, int num_heads, float scale_value, ";
constexpr std::string_view kChunkExample =
    "half(n, 2, 16), half(8, 16, 2, 16), half(8, 16, 2, 16), ints(8, 1, 1), "
    "context_lens=cpu([16]), mask=half(16, 16), seq_len=cpu([n]), num_kv_heads=2, num_heads=2, "
    "scale_value=0.1, out=half(n, 2, 16)";
constexpr std::string_view kCausalExample =
    "half(n, 2, 16), half(8, 16, 2, 16), half(8, 16, 2, 16), ints(8, 1, 1), "
    "context_lens=cpu([16]), mask=full(16, 16).triu(1).bfloat16(), seq_len=cpu([n]), "
    "num_kv_heads=2, num_heads=2, scale_value=0.1, out=half(n, 2, 16)";

}  // namespace

const Operator kPagedAttention({
    .schema = {"atb::_npu_paged_attention", kPagedArguments, ", *, Tensor? workspace=None) -> ()"},
    .summary = "Decodes one token of each sequence from a paged cache.",
    .examples = kPagedExample,
    .body = paged_attention,
    .on_cpu = "context_lens",
    .hints = "workspace",
});

const Operator kPagedAttentionWorkspace({
    .schema = {"atb::_npu_paged_attention_get_workspace", kPagedArguments, ") -> Tensor"},
    .summary = "A token workspace: attention needs none here.",
    .examples = kPagedExample,
    .body = token_workspace,
    .form = Form::kLabel,
    .on_cpu = "context_lens",
});

const Operator kPagedAttentionMla({
    .schema = "atb::_npu_paged_attention_mla(Tensor query, Tensor key_cache, int num_kv_heads, int "
              "num_heads, float scale_value, Tensor block_table, Tensor context_lens, int "
              "mla_vheadsize, Tensor(a!) out) -> ()",
    .summary = "`_npu_paged_attention` whose values are the first `mla_vheadsize` channels of the "
               "keys.",
    .examples = "half(n, 2, 24), half(8, 16, 1, 24), 1, 2, 0.1, ints(8, n, 1), cpu([3] * n), 16, "
                "half(n, 2, 16)",
    .body = paged_attention,
    .on_cpu = "context_lens",
});

const Operator kSplitfuse({
    .schema = {"atb::_npu_paged_attention_splitfuse", kSplitfuseArguments, "Tensor(a!) out) -> ()"},
    .summary = "Prefill and decoding in one batch, from a paged cache. `mask` has a row for each "
               "query.",
    .examples = kChunkExample,
    .body = splitfuse,
    .on_cpu = "context_lens seq_len",
});

const Operator kFlashAttentionQlens({
    .schema = "atb::_npu_flash_attention_qlens(Tensor query, Tensor key_cache, Tensor value_cache, "
              "Tensor block_table, Tensor mask, Tensor seq_len, Tensor context_lens, int "
              "num_kv_heads, int num_heads, float scale_value, Tensor(a!) out) -> ()",
    .summary = "Causal prefill after a prefix that is in a paged cache. `mask` is a triangle.",
    .examples = kCausalExample,
    .body = causal_attention,
    .on_cpu = "context_lens seq_len",
});

}  // namespace anynpu::backend::attention::atb
