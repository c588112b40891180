// ATB's decoding from a paged cache of int8 codes, or of MLA's latents and their rope parts.

#include "torch/npu_ops/attention/atb.h"
#include "torch/npu_ops/attention/page_table.h"
#include "torch/npu_ops/attention/pages.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::attention::atb {
namespace {

// The query is [T, N, D] with a token for each sequence, and its cache [blocks, block_size, Nkv,
// D].
void check_decoding(const Op& op, In query, In cache, int64_t heads, int64_t key_heads) {
  const Shape queries = Layout("TND").check(op, query, heads);
  op.check(key_heads > 0 && heads % key_heads == 0,
           "the query's heads must be a multiple of the key's, got ", heads, " and ", key_heads);
  op.check_rank(cache, 4);
  op.check_tensor(cache, {query.dtype}, {cache.shape.before(2) + Shape{key_heads, queries[3]}});
  op.check(!cache.shape.empty(), cache.name, " must not be empty, got shape ", cache.shape);
}

void int8_paged_attention(Op& op, In query, In key_cache, In value_cache, int64_t key_heads,
                          int64_t heads, double scale, In table, In context_lens, int64_t mode,
                          int64_t out_type, In key_scale, In value_scale, In out) {
  constexpr int64_t kOnline = 3;  // The weights are quantised as they come, the largest to this:
  constexpr double kLargestCode = 127;
  op.unsupported("quant_type", mode != kOnline, "unless it is 3");
  op.check_tensor(query, {kInt8});
  check_decoding(op, query, key_cache, heads, key_heads);
  op.check_tensor(value_cache, {kInt8}, {key_cache.shape});
  for (const Arg* each : {&key_scale, &value_scale}) op.check_tensor(*each, {kFloat32}, {{heads}});
  op.check_tensor(out, kHalves, {query.shape});
  op.check(out_type == static_cast<int64_t>(out.dtype), "outdata_type must be ",
           static_cast<int64_t>(out.dtype), " for an out of ", out.dtype, ", got ", out_type);
  const Lengths keys{read_lengths(op, context_lens), context_lens.numel()};
  op.check_shape(context_lens, {query.shape[0]});
  check_block_table(op, table, key_cache.shape[1], keys);
  if (op.traces()) return;

  const PageTable pages(op, table, key_cache, keys);
  const auto grouped = [&](In values) { return values->reshape({key_heads, -1, 1}); };
  const Tensor queries = query->unflatten(1, {key_heads, heads / key_heads}).to(at::kFloat);
  const Tensor factor = grouped(key_scale).mul(scale), results = queries.new_zeros(queries.sizes());
  for (int64_t i = 0; i < keys.count; ++i) {
    if (keys[i] == 0) continue;
    const Tensor weights =
        queries[i].bmm(pages.sequence(key_cache, i, key_heads).mT()).mul_(factor);
    const Tensor sum =
        weights.sub_(weights.amax(2, /*keepdim=*/true)).exp_().sum(2, /*keepdim=*/true);
    results[i].copy_(weights.mul_(kLargestCode)
                         .round_()
                         .bmm(pages.sequence(value_cache, i, key_heads))
                         .div_(sum));
  }
  out->copy_(results.mul_(grouped(value_scale).div(kLargestCode)).flatten(1, 2));
}

void latent_attention(Op& op, Out out) {
  const Arguments& given = op.arguments();
  const Arg query = op.tensor("q_nope"), query_rope = op.tensor("q_rope");
  const Arg latents = op.tensor("ctkv"), ropes = op.tensor("k_rope");
  const Arg table = op.tensor("block_tables"), output = op.tensor("output");
  const int64_t heads = given["q_headnum"].toInt(), key_heads = given["kv_headnum"].toInt();
  for (const auto& [name, usual] : {std::pair{"mask_type", "undefined"},
                                    {"calc_type", "calc_type_undefined"},
                                    {"cache_mode", "krope_ctkv"}}) {
    op.unsupported(name, given.given(name) && given[name].toStringView() != usual,
                   concat("unless it is ", usual));
  }
  op.check_tensor(query, kHalves);
  check_decoding(op, query, latents, heads, key_heads);
  check_decoding(op, query_rope, ropes, heads, key_heads);
  op.check_tensor(query_rope, {query.dtype}, {query.shape.with_size(2, query_rope.shape[2])});
  op.check_shape(ropes, latents.shape.with_size(3, ropes.shape[3]));
  op.check_optional(output, {query.dtype}, {query.shape});
  const Sizes lengths = op.sizes("context_lens");
  const Lengths rows{{1}, query.shape[0]},
      keys{{lengths.begin(), lengths.end()}, std::ssize(lengths)};
  check_scores(op, rows, keys, heads);
  check_block_table(op, table, latents.shape[1], keys);
  Op::result(out, query.dtype, query.shape);
  if (output.present()) out = *output;
  if (op.traces() || query.shape.empty()) return;

  if (!output.present()) out = query->new_empty(query->sizes());
  const Problem problem{.query = with_rope(heads_in(query, heads), heads_in(query_rope, heads)),
                        .scale = given["qk_scale"].toDouble(),
                        .sequences = packed_sequences(rows.ranges(), keys.ranges())};
  const Pages::Cache values{latents->transpose(1, 2)};
  attend_to_pages(
      op, problem,
      {.table = *table, .key = values, .key_rope = {ropes->transpose(1, 2)}, .value = values},
      heads_in(out, heads));
}

constexpr const char* kLatentArguments =
    "(Tensor q_nope, Tensor q_rope, Tensor ctkv, Tensor k_rope, Tensor block_tables, SymInt[] "
    "context_lens, int q_headnum, float qk_scale, int kv_headnum, *, Tensor? mask=None, SymInt[]? "
    "qseqlen=None, Tensor? qk_descale=None, Tensor? pv_descale=None, str? mask_type=None, str? "
    "calc_type=None, str? cache_mode=None";
#define ANYNPU_LATENT_EXAMPLE                                                                      \
  "half(n, 2, 16), half(n, 2, 8), half(4, 16, 1, 16), half(4, 16, 1, 8), ints(4, n, 1), [3] * n, " \
  "2, 0.1, 1"

}  // namespace

const Operator kInt8PagedAttention({
    .schema = "atb::_npu_paged_attention_quant(Tensor query, Tensor key_cache, Tensor value_cache, "
              "int num_kv_heads, int num_heads, float scale_value, Tensor block_table, Tensor "
              "context_lens, int quant_type, int outdata_type, Tensor k_descale, Tensor v_descale, "
              "Tensor(a!) out) -> ()",
    .summary =
        "`_npu_paged_attention` in int8, with `quant_type` 3. Each head has a scale for its "
        "scores and one for its output, and its weights are rounded to 127ths of the largest.",
    .examples =
        "int8(n, 2, 16), int8(4, 16, 1, 16), int8(4, 16, 1, 16), 1, 2, 0.01, ints(4, n, 1), "
        "cpu([3] * n), 3, 1, full(2), full(2), half(n, 2, 16)",
    .body = int8_paged_attention,
    .chips = kFromA2,
    .on_cpu = "context_lens",
});

const Operator kLatentAttention({
    .schema = {"atb::npu_multi_head_latent_attention", kLatentArguments, ") -> Tensor"},
    .summary = "Decodes one token of each sequence from MLA's paged latents, which are the values "
               "too, and their rope parts. The forms with `return_lse` are missing.",
    .examples = ANYNPU_LATENT_EXAMPLE,
    .body = latent_attention,
    .chips = kFromA2,
    .unsupported = "mask qseqlen qk_descale pv_descale",
});

const Operator kLatentAttentionOut(kLatentAttention,
                                   {"atb::npu_multi_head_latent_attention.out", kLatentArguments,
                                    ", Tensor(a!) output) -> Tensor(a!)"},
                                   ANYNPU_LATENT_EXAMPLE ", output=half(n, 2, 16)");

}  // namespace anynpu::backend::attention::atb
