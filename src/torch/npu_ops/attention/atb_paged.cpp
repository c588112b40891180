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
    // The 310P's kernels read these from the device.
    if (settings().chip.family == k310P && !is_on_cpu(op, context_lens)) {
      op.check_tensor(context_lens, {kInt32});
      lengths_ = *context_lens;
    }
    keys_ = {lengths_.defined() ? std::vector<Size>{0} : read_lengths(op, context_lens),
             context_lens.numel()};
    op.check_rank(context_lens, 1);
    check_block_table(op, table_, block_size_, keys_);
    check_scores(op, rows_, keys_, heads_);
    check_out(op, out_, query_, queries, keys, values);
  }

  const Lengths& rows() const { return rows_; }
  const Lengths& keys() const { return keys_; }  // Zeros, if only the device knows them.
  DType dtype() const { return query_.dtype; }
  Tensor out() const { return heads_in(out_, heads_); }

  // Lengths on the device may be at most `bound`.
  Problem problem(int64_t bound = INT64_MAX) const {
    const Lengths room{{std::min<int64_t>(table_.shape[1] * block_size_, bound)}, keys_.count};
    return {.query = heads_in(query_, heads_),
            .scale = op_.arguments()["scale_value"].toDouble(),
            .sequences =
                packed_sequences(rows_.ranges(), (lengths_.defined() ? room : keys_).ranges())};
  }

  Pages pages() const {
    Pages pages{.table = *table_, .lengths = lengths_, .key = {blocks_of(key_cache_)}};
    const Tensor& keys = pages.key.blocks;
    if (value_cache_.present()) {
      pages.value.blocks = blocks_of(value_cache_);
    } else if (keys.dim() == 4) {
      pages.value.blocks = keys.narrow(3, 0, value_size_);
    } else if (value_size_ % keys.size(4) == 0) {
      pages.value.blocks = keys.narrow(2, 0, value_size_ / keys.size(4));
    } else {
      pages.value.blocks = keys.transpose(2, 3).flatten(3).narrow(3, 0, value_size_);
    }
    return pages;
  }

 private:
  // A fake tensor has no label, and a 310P needs none: there the shape decides.
  bool is_tiled(In cache) const {
    if (!op_.traces() && is_fractal_nz(format_of(*cache))) return true;
    return (op_.traces() || settings().chip.family == k310P) && cache.shape[2] != kv_heads_ &&
           cache.shape[3] == 16;
  }

  Tensor blocks_of(In cache) const {
    if (!is_tiled(cache)) return cache->transpose(1, 2);
    if (cache.shape[1] % kv_heads_ == 0) return cache->unflatten(1, {kv_heads_, -1});
    // Heads share tiles, which takes a copy.
    return cache->transpose(1, 2).flatten(2).unflatten(2, {kv_heads_, -1}).transpose(1, 2);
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
  Tensor lengths_;  // On the device.
};

int64_t most_keys(const Problem& problem) {
  int64_t most = 0;
  for (const Sequence& sequence : problem.sequences) most = std::max(most, sequence.keys.size);
  return most;
}

void paged_attention(Op& op) {
  const PagedPlan plan(op);
  if (!op.traces()) attend_to_pages(op, plan.problem(), plan.pages(), plan.out());
}

// The mask has a row for each query of the batch.
void splitfuse(Op& op) {
  const PagedPlan plan(op);
  const Mask mask(op, op.tensor("mask"), {plan.dtype()});
  op.check(mask.shape()[0] >= plan.rows().total() && mask.shape()[1] >= plan.keys().longest(),
           "mask must be [T, S] with S at least ", plan.keys().longest(), " and T at least ",
           plan.rows().total(), ", got shape ", mask.shape());
  if (op.traces()) return;

  // Neighbours with equally many rows are evenly spaced in the mask, and so share a launch.
  const Problem all = plan.problem(mask.shape()[1]);
  const Pages pages = plan.pages();
  const Tensor out = plan.out();
  const int64_t total = plan.rows().total(), count = std::ssize(all.sequences);
  if (total < out.size(2)) out.slice(2, total).zero_();
  Problem masks;
  mask.apply({0, total}, most_keys(all), masks);
  for (int64_t first = 0, end = 0; first < count; first = end) {
    const Range rows = all.sequences[first].rows;
    Problem some{.scale = all.scale};
    for (; end < count && all.sequences[end].rows.size == rows.size; ++end) {
      some.sequences.push_back(all.sequences[end]);
      some.sequences.back().rows.begin -= rows.begin;
    }
    const auto own = [&](const Tensor& heads) {
      return heads.narrow(2, rows.begin, (end - first) * rows.size);
    };
    some.query = own(all.query);
    const bool adds = masks.bias.defined();
    (adds ? some.bias : some.hidden) =
        own(adds ? masks.bias : masks.hidden)[0][0].unflatten(0, {end - first, 1, rows.size});
    Pages theirs = pages;
    theirs.table = pages.table.slice(0, first, end);
    if (pages.lengths.defined()) theirs.lengths = pages.lengths.slice(0, first, end);
    attend_to_pages(op, some, theirs, own(out));
  }
}

void causal_attention(Op& op) {
  const PagedPlan plan(op);
  const Mask mask(op, op.tensor("mask"), kHalves);
  mask.check_compressed(op, std::nullopt);
  if (op.traces()) return;

  Problem problem = plan.problem();
  mask.apply_compressed(op, most_keys(problem), problem);
  attend_to_pages(op, problem, plan.pages(), plan.out());
}

void compressed_splitfuse(Op& op) {
  constexpr int64_t kCompressedPagedMask = 5;
  check_mask_type(op, kCompressedPagedMask);
  Mask(op, op.tensor("mask"), kHalves).check_compressed(op, kCompressedMaskSize);
  causal_attention(op);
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

const Operator kSplitfuseV2({
    .schema = {"atb::_npu_paged_attention_splitfuse_v2", kSplitfuseArguments,
               "*, int? mask_type=5, Tensor(a!) out) -> ()"},
    .summary =
        "Causal prefill and decoding in one batch, from a paged cache. `mask` is a triangle.",
    .examples = kCausalExample,
    .body = compressed_splitfuse,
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
