// Attention to the keys that each query selects, a bounded number of queries at a time.

#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>

#include <bit>

#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/sparse/scores.h"

namespace anynpu::backend::sparse {
namespace {

using attention::kLargest;
using attention::Statistics;

constexpr int64_t kAbsorbed = 2;  // The attention_mode of MLA.
constexpr int64_t kByTile = 2;    // The only key_quant_mode and value_quant_mode.

// The arguments that say which keys are read.
struct Indices {
  Indices(Op& op, const Batch& batch)
      : given(op.tensor("sparse_indices")), run(op.arguments()["sparse_block_size"].toInt()) {
    op.check_between("sparse_block_size", run, 1, 1 << 16);
    keys = batch.check_indices(given) * run;
  }

  Arg given;
  int64_t run;
  Size keys;  // Of each query.
};

// The plan of the forward pass.
struct SparseForward {
  explicit SparseForward(Op& call)
      : op(call),
        batch(op, {query, op.tensor("key"), layout_named(op, "layout_query"),
                   layout_named(op, "layout_kv"), op.tensor("actual_seq_lengths_query"),
                   op.tensor("actual_seq_lengths_kv")}),
        indices(op, batch) {
    op.check_tensor(query, kHalves);
    op.check_optional(sinks, {kFloat32}, {{batch.heads()}});
    op.check(mode == 0 || mode == kAbsorbed, "attention_mode must be 2, got ", mode);
  }

  void check_limits() const {
    const auto heads = static_cast<uint64_t>(batch.heads());
    batch.limit(mode == kAbsorbed, "attention_mode must be 2, got ", mode);
    batch.limit(heads <= 128 && (ops::chip_is(k950) || std::has_single_bit(heads)), "got ", query);
    batch.limit(!sinks.present() || ops::chip_is(k950), "only the 950 takes sinks");
    batch.limit(std::has_single_bit(static_cast<uint64_t>(indices.run)) &&
                    indices.run <= (ops::chip_is(k950) ? 1 : 128) &&
                    (!batch.paged() || batch.block_size() % indices.run == 0),
                "got sparse_block_size ", indices.run);
  }

  // load(chunk, selection) gives the float32 queries, keys and values.
  template <class Load>
  Statistics run(Out out, const Load& load) {
    batch.place();
    out = query->new_empty(plain(out.shape));
    const auto statistic = [&] {
      return query->new_empty({batch.for_queries({}).numel(), batch.heads()}, at::kFloat);
    };
    const Statistics all{statistic(), statistic()};
    const Tensor selected = indices.given->contiguous();
    for (const Range chunk : batch.chunks(indices.keys * (query.shape[-1] + batch.heads()))) {
      const Selection selection = batch.select(selected, chunk, indices.run);
      const auto [queries, keys, values] = load(chunk, selection);
      const Tensor weights = selected_scores(queries, keys, scale, selection);
      const Tensor max = weights.amax(2).clamp_min_(-kLargest);
      if (sinks.present()) max.clamp_min_(*sinks);
      const Tensor sum = weights.sub_(max.unsqueeze(2)).exp_().sum(2);
      if (sinks.present()) sum.add_(sinks->sub(max).exp_());
      sum.masked_fill_(sum.eq(0), kLargest);
      batch.part(*out, chunk).copy_(at::bmm(weights, values).div_(sum.unsqueeze(2)));
      all.max.narrow(0, chunk.begin, chunk.size).copy_(max);
      all.sum.narrow(0, chunk.begin, chunk.size).copy_(sum);
    }
    return all;
  }

  Op& op;
  Arg query = op.tensor("query"), sinks = op.tensor("sinks");
  int64_t mode = op.arguments()["attention_mode"].toInt();
  double scale = op.arguments()["scale_value"].toDouble();
  Batch batch;
  Indices indices;
};

// In MLA the values are the keys without their rope part, and need not be read again.
bool starts_as(In value, In key) {
  return value->is_alias_of(*key) && value->strides() == key->strides() &&
         value->storage_offset() == key->storage_offset();
}

Tensor selected_values(In value, In key, const Tensor& keys, const Selection& selection) {
  return starts_as(value, key) ? keys.narrow(2, 0, value.shape[-1])
                               : selection.of(*value).to(at::kFloat);
}

void sparse_attention(Op& op, Out out, Out max, Out sum) {
  SparseForward plan(op);
  Scores scores(op, plan.batch);
  const Arg value = op.tensor("value");
  op.check_tensor(value, {plan.query.dtype}, {scores.key.shape});
  const bool wants_statistics = op.arguments().given("return_softmax_lse");
  Op::result(out, plan.query.dtype, plan.query.shape);
  for (Output* each : {&max, &sum})
    Op::result(*each, kFloat32, wants_statistics ? plan.batch.statistics_shape() : Shape{0});
  if (op.traces()) return;

  plan.check_limits();
  plan.batch.limit(plan.query.shape[-1] == 512 && scores.query_rope.present() &&
                       scores.query_rope.shape[-1] == 64,
                   "got ", plan.query, " and ", scores.query_rope);
  plan.batch.limit(!wants_statistics || !plan.batch.paged(),
                   "return_softmax_lse is not for a paged cache");
  scores.prepare();
  const Statistics statistics = plan.run(out, [&](Range chunk, const Selection& selection) {
    const Tensor keys = scores.keys(selection);
    return std::array{scores.queries(chunk), keys,
                      selected_values(value, scores.key, keys, selection)};
  });
  if (!wants_statistics) return;
  max = statistics.max;
  sum = statistics.sum;
}

// A cache whose rows hold 8-bit codes, the bytes of the rope part, and those of a float32 scale for
// each tile of codes.
struct PackedRows {
  PackedRows(Op& call, In query) : op(call), rope_dtype(to_scalar_type(query.dtype)) {
    op.check_between("rope_head_dim", rope, 1, query.shape[-1] - 1);
    latent = query.shape[-1] - rope;
    op.check(tile > 0 && latent % tile == 0, "tile_size must divide the ", latent,
             " channels that are not rope, got ", tile);
    width = latent + 2 * rope + 4 * (latent / tile);
  }

  DType check(In cache) const {
    const DType dtype = check_codes(op, cache);
    const std::string argument = concat(cache.name, "_dtype");
    op.check(dtype == kHiFloat8 || !op.arguments().given(argument), "The ", argument,
             " is only used to support hifloat8, got ", dtype);
    return dtype;
  }

  static Tensor field(const Tensor& rows, int64_t begin, int64_t end, c10::ScalarType dtype) {
    return rows.slice(2, begin, end).clone(c10::MemoryFormat::Contiguous).view(dtype);
  }
  Tensor ropes(const Tensor& rows) const {
    return field(rows, latent, latent + 2 * rope, rope_dtype).to(at::kFloat);
  }
  Tensor latents(const Tensor& rows, DType dtype, const Tensor& with_scales) const {
    const Tensor scales = field(with_scales, latent + 2 * rope, width, at::kFloat);
    return decoded(op, rows.narrow(2, 0, int64_t{latent}), dtype)
        .unflatten(2, {-1, tile})
        .mul_(scales.unsqueeze(3))
        .flatten(2);
  }

  Op& op;
  c10::ScalarType rope_dtype;
  int64_t rope = op.arguments()["rope_head_dim"].toInt();
  int64_t tile = op.arguments()["tile_size"].toInt();
  Size latent, width;
};

void quantized_sparse_attention(Op& op, Out out) {
  SparseForward plan(op);
  for (const char* name : {"key_quant_mode", "value_quant_mode"})
    op.check_between(name, op.arguments()[name].toInt(), kByTile, kByTile);
  const PackedRows packed(op, plan.query);
  const Arg key = op.tensor("key"), value = op.tensor("value");
  const DType dtype = packed.check(key);
  op.check(packed.check(value) == dtype, "value must have the key's dtype, ", dtype, ", got ",
           value.dtype);
  op.check_shape(key, plan.batch.for_keys({1, packed.width}));
  op.check_tensor(value, {key.dtype}, {key.shape, key.shape.with_size(-1, packed.latent)});
  Op::result(out, plan.query.dtype, plan.query.shape.with_size(-1, packed.latent));
  if (op.traces()) return;

  plan.check_limits();
  plan.batch.limit(packed.latent == 512 && packed.rope == 64 && packed.tile == 128, "got ",
                   plan.query, ", rope_head_dim ", packed.rope, " and tile_size ", packed.tile);
  plan.batch.limit(plan.indices.run <= 16 && (dtype != kHiFloat8 || plan.indices.keys == 2048),
                   "got ", plan.indices.given, " and sparse_block_size ", plan.indices.run);
  const Tensor queries = plan.query->contiguous();
  plan.run(out, [&](Range chunk, const Selection& selection) {
    const Tensor rows = selection.of(*key), latents = packed.latents(rows, dtype, rows);
    Tensor values = latents;
    if (!starts_as(value, key)) {
      const Tensor own = selection.of(*value);
      values = packed.latents(own, dtype, value.shape == key.shape ? own : rows);
    }
    return std::array{plan.batch.part(queries, chunk).to(at::kFloat),
                      at::cat({latents, packed.ropes(rows)}, 2), values};
  });
}

void sparse_attention_grad(Op& op, Out dquery, Out dkey, Out dvalue, Out dquery_rope,
                           Out dkey_rope) {
  const std::string_view layout = layout_named(op, "layout");
  Batch batch(op, {op.tensor("query"), op.tensor("key"), layout, layout,
                   op.tensor("actual_seq_qlen"), op.tensor("actual_seq_kvlen")});
  const Indices indices(op, batch);
  Scores scores(op, batch);
  const Arg value = op.tensor("value"), out = op.tensor("out"), grad = op.tensor("d_out"),
            max = op.tensor("softmax_max"), sum = op.tensor("softmax_sum");
  const DType dtype = scores.query.dtype;
  op.check_tensor(value, {dtype}, {scores.key.shape});
  for (const Arg* each : {&out, &grad}) op.check_tensor(*each, {dtype}, {scores.query.shape});
  for (const Arg* each : {&max, &sum})
    op.check_tensor(*each, {kFloat32}, {batch.statistics_shape()});
  const auto like = [&](Out result, In input) {
    Op::result(result, dtype, input.present() ? input.shape : Shape{0});
  };
  like(dquery, scores.query);
  like(dkey, scores.key);
  like(dvalue, value);
  like(dquery_rope, scores.query_rope);
  like(dkey_rope, scores.key_rope);
  if (op.traces()) return;

  batch.place();
  scores.prepare();
  const int64_t size = value.shape[-1], slots = batch.for_keys({}).numel();
  const int64_t whole = size + (scores.key_rope.present() ? int64_t{scores.key_rope.shape[-1]} : 0);
  const Tensor query_grads = out->new_empty(plain(out.shape.with_size(-1, whole)));
  const Tensor key_grads = max->new_zeros({slots, whole});
  dvalue = max->new_zeros({slots, size});
  const Statistics statistics{by_query(max), by_query(sum)};
  const Tensor selected = indices.given->contiguous(), outs = out->contiguous(),
               grads = grad->contiguous();
  for (const Range chunk : batch.chunks(2 * indices.keys * scores.width())) {
    const Selection selection = batch.select(selected, chunk, indices.run);
    const Tensor queries = scores.queries(chunk), keys = scores.keys(selection);
    const Tensor weights =
        softmax_by(selected_scores(queries, keys, scores.scale, selection), statistics, chunk);
    const Tensor dy = batch.part(grads, chunk).to(at::kFloat);
    const Tensor score_grad = at::bmm(dy, selected_values(value, scores.key, keys, selection).mT())
                                  .sub_(dy.mul(batch.part(outs, chunk)).sum(2, /*keepdim=*/true))
                                  .mul_(weights)
                                  .mul_(scores.scale);
    batch.part(query_grads, chunk).copy_(at::bmm(score_grad, keys));
    selection.add_to(key_grads, at::bmm(score_grad.mT(), queries));
    selection.add_to(*dvalue, at::bmm(weights.mT(), dy));
  }
  dquery = query_grads.narrow(-1, 0, size);
  dkey = key_grads.narrow(-1, 0, size);
  if (whole == size) return;
  dquery_rope = query_grads.slice(-1, size);
  dkey_rope = key_grads.slice(-1, size);
}

}  // namespace

const Operator kSparseAttentionGrad({
    .schema =
        "npu_sparse_flash_attention_grad(Tensor query, Tensor key, Tensor value, Tensor "
        "sparse_indices, Tensor d_out, Tensor out, Tensor softmax_max, Tensor softmax_sum, float "
        "scale_value, int sparse_block_size, Tensor? query_rope=None, Tensor? key_rope=None, "
        "Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, str? layout=\"BSND\", int? "
        "sparse_mode=3, int? pre_tokens=9223372036854775807, int? next_tokens=9223372036854775807, "
        "int? attention_mode=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    .summary = "The gradients of `query`, `key`, `value`, `query_rope` and `key_rope`.",
    .examples = "half(n, 3, 2, 16), half(n, 8, 1, 16), half(n, 8, 1, 16), ints(8, n, 3, 1, 4), "
                "half(n, 3, 2, 16), half(n, 3, 2, 16), full(n, 1, 3, 2), full(n, 1, 3, 2), 0.1, 1",
    .body = sparse_attention_grad,
    .chips = kFromA2,
    .hints = "attention_mode",
    .base_formats = kAllFamilies,
});

namespace {

Tensors sparse_attention_formula(const Saved& s) {
  if (s.given("block_table") || !s.given("return_softmax_lse")) {
    throw Error(ErrorDomain::kOps, ErrorCode::kNotSupported,
                "npu_sparse_flash_attention has no gradient with block_table, or without "
                "return_softmax_lse=True");
  }
  return kSparseAttentionGrad({s["query"], s["key"], s["value"], s["sparse_indices"], s.grad(),
                               s.result(0), s.result(1), s.result(2), s["scale_value"],
                               s["sparse_block_size"], s["query_rope"], s["key_rope"],
                               s["actual_seq_lengths_query"], s["actual_seq_lengths_kv"],
                               s["layout_query"], s["sparse_mode"]});
}

}  // namespace

const Operator kSparseAttention({
    .schema =
        "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, "
        "float scale_value, *, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, "
        "Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None, int "
        "sparse_block_size=1, str layout_query=\"BSND\", str layout_kv=\"BSND\", int "
        "sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, "
        "int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None) -> (Tensor, "
        "Tensor, Tensor)",
    .summary = "MLA over the keys that `sparse_indices` selects for each query. Returns the "
               "output, and `softmax_max` and `softmax_sum` if asked.",
    .examples = "half(n, 2, 16).to(torch.float16), half(20, 1, 16), half(20, 1, 16), ints(8, n, 1, "
                "4), 0.25, actual_seq_lengths_query=cpu([n]), actual_seq_lengths_kv=cpu([20]), "
                "query_rope=half(n, 2, 8), key_rope=half(20, 1, 8), layout_query='TND', "
                "layout_kv='TND', attention_mode=2, return_softmax_lse=True",
    .body = sparse_attention,
    .chips = kFromA2,
    .gradient = {.inputs = "query key value query_rope key_rope",
                 .saves = "query key value sparse_indices query_rope key_rope block_table "
                          "actual_seq_lengths_query actual_seq_lengths_kv 0 1 2",
                 .formula = sparse_attention_formula},
    .base_formats = kAllFamilies,
});

const Operator kQuantizedSparseAttention({
    .schema =
        "npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor "
        "sparse_indices, float scale_value, int key_quant_mode, int value_quant_mode, *, Tensor? "
        "key_dequant_scale=None, Tensor? value_dequant_scale=None, Tensor? block_table=None, "
        "Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, int "
        "sparse_block_size=1, str layout_query=\"BSND\", str layout_kv=\"BSND\", int "
        "sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, "
        "int attention_mode=0, int quant_scale_repo_mode=1, int tile_size=128, int "
        "rope_head_dim=64, int? key_dtype=None, int? value_dtype=None, Tensor? sinks=None) -> "
        "Tensor",
    .summary = "`npu_sparse_flash_attention` to a cache of [packed 8-bit "
               "rows](latent-attention.md#the-prologues). `query` ends with its rope part, which "
               "the output lacks. A `value` of codes alone takes the key's scales.",
    .examples = "half(n, 3, 2, 24), torch.cat([int8(n, 8, 1, 16), half(n, 8, 1, "
                "8).view(torch.int8), full(n, 8, 1, 2).view(torch.int8)], 3), int8(n, 8, 1, 16), "
                "ints(8, n, 3, 1, 4), 0.05, 2, 2, attention_mode=2, tile_size=8, rope_head_dim=8",
    .body = quantized_sparse_attention,
    .chips = kFromA2,
    .unsupported = "key_dequant_scale value_dequant_scale quant_scale_repo_mode",
});

}  // namespace anynpu::backend::sparse
