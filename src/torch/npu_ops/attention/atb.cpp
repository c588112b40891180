// The attention operators of the ATB library, which take lengths in CPU tensors and write to `out`.

#include "torch/device/formats.h"
#include "torch/npu_ops/attention/pages.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention {
namespace {

// A trace cannot read them, and takes them for zeros.
Lengths read_lengths(const Op& op, In lengths) {
  const bool on_cpu = op.traces()
                          ? !lengths->key_set().has_backend(c10::BackendComponent::PrivateUse1Bit)
                          : lengths->is_cpu();
  if (!on_cpu || lengths.dtype != kInt32 || lengths.rank() != 1) {
    op.fail(ErrorCode::kType, lengths.name, " must be a 1-D int32 tensor on the CPU, got ",
            lengths.dtype, " of shape ", lengths.shape, on_cpu ? "" : " on the device");
  }
  if (op.traces()) return {{0}, lengths.numel()};
  const Tensor dense = lengths->contiguous();
  return {{dense.const_data_ptr<int32_t>(), dense.const_data_ptr<int32_t>() + dense.numel()},
          dense.numel()};
}

// [T, N, D] or [T, N * D].
Layout layout_of(In tensor) { return Layout(tensor.rank() == 2 ? "TH" : "TND"); }

Shape check_heads(const Op& op, In tensor, int64_t heads, In query) {
  op.check_tensor(query, kHalves);
  op.check_tensor(tensor, {query.dtype});
  return layout_of(tensor).check(op, tensor, heads);
}

void check_out(const Op& op, In out, In query, const Shape& queries, const Shape& keys,
               const Shape& values) {
  check_operands(op, queries, keys, values);
  op.check(check_heads(op, out, queries[1], query) == queries.with_size(3, values[3]),
           "out must have ", queries[2], " tokens with heads of size ", values[3], ", got shape ",
           out.shape);
}

Tensor heads_in(In tensor, int64_t heads) { return layout_of(tensor).view(*tensor, heads); }

// A fake tensor has no label, so there the shape decides.
bool is_tiled(const Op& op, In cache, int64_t heads) {
  return op.traces() ? cache.shape[2] != heads : is_fractal_nz(format_of(*cache));
}

// Returns [1, heads, block_size, D].
Shape check_cache(const Op& op, In cache, int64_t heads, In query) {
  op.check_tensor(cache, {query.dtype});
  op.check_rank(cache, 4);
  const bool tiled = is_tiled(op, cache, heads);
  const Size width = cache.shape[tiled ? 1 : 2] * cache.shape[3];
  op.check(
      heads > 0 && !cache.shape.empty() && (tiled ? width % heads == 0 : cache.shape[2] == heads),
      cache.name, " must be [blocks, block_size, num_kv_heads, D] with ", heads,
      " heads, got shape ", cache.shape);
  return {1, heads, cache.shape[tiled ? 2 : 1], width / heads};
}

void paged_attention(Op& op, In query, In key_cache, In value_cache, int64_t kv_heads,
                     int64_t heads, double scale, In table, In context_lens, In out) {
  const Shape queries = check_heads(op, query, heads, query);
  const Shape keys = check_cache(op, key_cache, kv_heads, query),
              values = check_cache(op, value_cache, kv_heads, query);
  op.check(key_cache.shape[0] == value_cache.shape[0] && keys[2] == values[2],
           "key_cache and value_cache must have the same blocks, got ", key_cache, " and ",
           value_cache);
  const Lengths rows{{1}, queries[2]}, lengths = read_lengths(op, context_lens);
  check_block_table(op, table, keys[2], lengths);
  check_scores(op, rows, lengths, heads);
  check_out(op, out, query, queries, keys, values);
  if (op.traces()) return;

  const Pages pages(op, *table, key_cache.shape[0], keys[2], lengths);
  const auto gathered = [&](In cache) {
    return pages.gather(is_tiled(op, cache, kv_heads) ? cache->transpose(1, 2) : *cache, kv_heads);
  };
  heads_in(out, heads)
      .copy_(forward({.query = heads_in(query, heads),
                      .key = gathered(key_cache),
                      .value = gathered(value_cache),
                      .scale = scale,
                      .sequences = packed_sequences(rows.ranges(), pages.ranges())})
                 .out);
}

void flash_attention(Op& op, In query, In key, In value, In mask, In seq_len, double scale,
                     int64_t heads, int64_t kv_heads, In out) {
  const Shape queries = check_heads(op, query, heads, query),
              keys = check_heads(op, key, kv_heads, query);
  check_out(op, out, query, queries, keys, check_heads(op, value, kv_heads, query));
  const Lengths lengths = read_lengths(op, seq_len);
  op.check(lengths.count != 0, "seq_len must not be empty");
  Size tokens = 0;
  for (const Size length : lengths.values) {
    op.check(length >= 0, "seq_len must not be negative, got ", length);
    tokens = tokens + length;
  }
  op.check(tokens <= min(queries[2], keys[2]), "seq_len must add up to at most the ",
           min(queries[2], keys[2]), " tokens, got ", tokens);
  const Size longest = lengths.longest();
  op.check_optional(mask, {query.dtype});
  op.check(!mask.present() || (mask.rank() == 2 && min(mask.shape[0], mask.shape[1]) >= longest),
           "mask must be [S, S] with S at least ", longest, ", got shape ", mask.shape);
  if (op.traces()) return;

  Problem problem{.query = heads_in(query, heads),
                  .key = heads_in(key, kv_heads),
                  .value = heads_in(value, kv_heads),
                  .scale = scale,
                  .sequences = packed_sequences(lengths.ranges(), lengths.ranges())};
  if (mask.present()) {
    const Tensor corner =
        mask->narrow(0, 0, longest).narrow(1, 0, longest).unsqueeze(0).unsqueeze(0);
    (mask.dtype == kFloat16 ? problem.bias : problem.hidden) =
        mask.dtype == kFloat16 ? corner : corner.ne(0);
  }
  heads_in(out, heads).copy_(forward(problem).out);
}

void flash_attention_unpad(Op& op, In query, In key, In value, In seq_len, double scale,
                           int64_t heads, int64_t kv_heads, In out) {
  flash_attention(op, query, key, value, {}, seq_len, scale, heads, kv_heads, out);
}

constexpr const char* kPagedArguments =
    "(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, int num_heads, float "
    "scale_value, Tensor block_table, Tensor context_lens, Tensor(a!) out";
constexpr std::string_view kPagedExample =
    "half(n, 2, 16), half(8, 16, 2, 16), half(8, 16, 2, 16), 2, 2, 0.1, ints(8, n, 1), cpu([3] * "
    "n), half(n, 2, 16)";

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

const Operator kFlashAttention({
    .schema =
        "atb::_npu_flash_attention(Tensor query, Tensor key, Tensor value, Tensor mask, Tensor "
        "seq_len, float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
    .summary = "Self-attention of packed sequences. A float16 `mask` is added to the scores, and a "
               "bfloat16 one hides where it is not zero.",
    .examples = "half(n, 2, 16), half(n, 2, 16), half(n, 2, 16), half(16, 16), cpu([n]), 0.1, 2, "
                "2, half(n, 2, 16)",
    .body = flash_attention,
    .on_cpu = "seq_len",
});

const Operator kFlashAttentionUnpad({
    .schema = "atb::_npu_flash_attention_unpad(Tensor query, Tensor key, Tensor value, Tensor "
              "seq_len, float scale_value, int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
    .summary = "`_npu_flash_attention` without a mask.",
    .examples =
        "half(n, 2, 16), half(n, 2, 16), half(n, 2, 16), cpu([n]), 0.1, 2, 2, half(n, 2, 16)",
    .body = flash_attention_unpad,
    .on_cpu = "seq_len",
});

}  // namespace anynpu::backend::attention
