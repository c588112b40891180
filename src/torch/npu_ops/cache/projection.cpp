// From the fused projection of queries, keys and values to rotated queries and filled caches.

#include <ATen/ops/arange.h>

#include "ops/norm/rms_norm.h"
#include "torch/npu_ops/cache/rows.h"
#include "torch/npu_ops/core/copies.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/quant/arithmetic.h"
#include "torch/npu_ops/rotary/rotary.h"

namespace anynpu::backend::cache {
namespace {

// Of float32 [tokens, heads, D], by angles that have D values for each token.
Tensor rotated_heads(Op& op, const Tensor& heads, const Tensor& cos, const Tensor& sin) {
  const auto by_token = [&](std::string_view name, const Tensor& angles) {
    return op.describe(name, angles.reshape({heads.size(0), 1, heads.size(2)}));
  };
  const Arg x = op.describe("the heads", heads);
  ops::Tensor y;
  ops::rotate(
      op, op.strided(x, 1),
      rotary::angles_for(op, x, by_token("cos", cos), by_token("sin", sin), ops::RotaryMode::kHalf),
      y);
  return op.made(y);
}

void check_head_size(const Op& op, Size size) {
  op.check(size > 0 && size % 2 == 0, "the head size must be positive and even, got ", size);
}

// The arguments that quantise keys, or values, and the cache that takes them.
struct Destination {
  Arg cache, scale, offset;

  void check_scales(const Op& op, Size heads, Size size) const {
    for (const Arg* each : {&scale, &offset})
      op.check_optional(*each, {kFloat32}, {{heads, size}, {heads * size}, {size}});
    op.check(scale.present() || !offset.present(), offset.name, " needs ", scale.name);
  }

  Arg rows(Op& op, const Tensor& heads, Scaling scaling) const {
    if (!scale.present()) return op.describe("the heads", heads.to(cache->dtype()));
    const auto by_head = [&](In values) {
      return values.present() ? values->reshape({-1, heads.size(2)}) : Tensor();
    };
    return op.describe("the heads", quantize(heads, scaling, by_head(scale), by_head(offset)));
  }
};

// An int32 x is the result of a quantised product.
Tensor dequantized_projection(In x, In weight_scale, In activation_scale) {
  Tensor rows = x->flatten(0, -2).to(at::kFloat);
  if (weight_scale.present()) rows = rows.mul(*weight_scale);
  if (activation_scale.present()) rows = rows.mul(activation_scale->reshape({rows.size(0), 1}));
  return rows;
}

void rope_and_cache(Op& op, DTypes dtypes, Out query, Out key, Out value, Out key_cache,
                    Out value_cache) {
  const Arg x = op.tensor("x"), cos = op.tensor("cos"), sin = op.tensor("sin");
  const Arg indices = op.tensor("indices"), weight_scale = op.tensor("weight_scale");
  const Arg activation_scale = op.tensor("activation_scale");
  const Destination keys{op.tensor("k_cache"), op.tensor("scale_k"), op.tensor("offset_k")};
  const Destination values{op.tensor("v_cache"), op.tensor("scale_v"), op.tensor("offset_v")};
  const Ints widths = op.integers("size_splits");
  op.check_tensor(x, dtypes);
  op.check_rank(x, 2, 3);
  op.check_rank(keys.cache, 4);
  const Shape& room = keys.cache.shape;
  const Shape tokens = x.shape.before(-1);
  const Size items = x.shape[0], length = x.rank() == 3 ? x.shape[1] : Size(1);
  const Size heads = room[2], size = room[3];
  check_head_size(op, size);
  op.check(widths.size() == 3 && heads > 0 && widths[1] == heads * size && widths[2] == widths[1] &&
               widths[0] == x.shape[-1] - 2 * widths[1] && widths[0] >= 0 && widths[0] % size == 0,
           "size_splits must divide ", x,
           " into whole heads of queries, and the keys and values of ", keys.cache, ", got ",
           c10::IntArrayRef(widths.data(), widths.size()));
  op.check(items <= room[0] && length <= room[1], x, " must fit into ", keys.cache);
  for (const Destination* each : {&keys, &values}) {
    op.check_tensor(each->cache, {kInt8}, {room});
    each->check_scales(op, heads, size);
  }
  op.check_tensor(cos, kHalves, {tokens + Shape{1, size}, tokens + Shape{size}});
  op.check_tensor(sin, {cos.dtype}, {cos.shape});
  op.check_tensor(indices, {kInt32}, {{items}});
  if (x.dtype == kInt32) {
    op.check_tensor(weight_scale, {kFloat32}, {x.shape.from(-1)});
    op.check_optional(activation_scale, {kFloat32}, {tokens, {tokens.numel()}});
  } else {
    op.check_tensor(x, {cos.dtype});
  }
  const bool wants_all = op.arguments().given("kv_output");
  Op::result(query, cos.dtype, tokens + Shape{widths[0] / size, size});
  for (Output* each : {&key, &value})
    Op::result(*each, cos.dtype, wants_all ? tokens + Shape{heads, size} : Shape{0});
  key_cache = *keys.cache;
  value_cache = *values.cache;
  if (op.traces() || tokens.empty()) return;

  const Tensor all =
      dequantized_projection(x, weight_scale, activation_scale).unflatten(1, {-1, size});
  const Tensor rotated = rotated_heads(op, all.slice(1, 0, all.size(1) - heads), *cos, *sin);
  const Tensor key_heads = rotated.slice(1, rotated.size(1) - heads);
  const Tensor value_heads = all.slice(1, rotated.size(1));
  query = rotated.slice(1, 0, rotated.size(1) - heads);
  if (wants_all) {
    key = key_heads;
    value = value_heads;
  }
  const Tensor start = checked_indices(
      op, *indices, {.bound = room[1] - length + 1, .otherwise = -length},
      "indices must give a start from 0 to below {bound}, so that the tokens fit, got {value}");
  copy_rows(op,
            slots_in(at::arange(int64_t{items}, start.options()).unsqueeze(1), room[1],
                     start.unsqueeze(1).add(at::arange(int64_t{length}, start.options()))),
            {{keys.rows(op, key_heads, Scaling::kMultiply), keys.cache, room[1]},
             {values.rows(op, value_heads, Scaling::kMultiply), values.cache, room[1]}});
}

void rope_quant_kvcache(Op& op, Out query, Out key, Out value, Out key_cache, Out value_cache) {
  rope_and_cache(op, kHalves, query, key, value, key_cache, value_cache);
}

void dequant_rope_quant_kvcache(Op& op, Out query, Out key, Out value, Out key_cache,
                                Out value_cache) {
  rope_and_cache(op, {kInt32}, query, key, value, key_cache, value_cache);
}

// Returns [B, S, N, D].
Shape check_qkv(Op& op, In qkv, Ints heads) {
  const Ints sizes = op.integers("qkv_size");
  op.check(sizes.size() == 4, "the size of qkv_size must be 4, got ", sizes.size());
  op.check(heads.size() == 3, "the size of head_nums must be 3, got ", heads.size());
  for (const int64_t size : sizes) op.check_between("each of qkv_size", size, 0, INT32_MAX);
  for (const int64_t count : heads) op.check_between("each of head_nums", count, 1, sizes[2]);
  op.check(heads[0] + heads[1] + heads[2] == sizes[2], "head_nums must add up to the ", sizes[2],
           " heads of qkv_size, got ", heads[0] + heads[1] + heads[2]);
  check_head_size(op, sizes[3]);
  op.check_tensor(qkv, kHalves, {{sizes[0] * sizes[1], sizes[2] * sizes[3]}});
  return Shape(sizes);
}

void norm_rope_and_cache(Op& op, In q_out, In k_cache, In v_cache, Out query, Out key, Out value) {
  const Arg qkv = op.tensor("qkv"), cos = op.tensor("cos"), sin = op.tensor("sin");
  const Arg q_gamma = op.tensor("q_gamma"), k_gamma = op.tensor("k_gamma");
  const Arg index = op.tensor("index");
  const Ints given_heads = op.integers("head_nums");
  const std::vector<int64_t> heads(given_heads.begin(), given_heads.end());
  const Shape sizes = check_qkv(op, qkv, heads);
  const Size tokens = qkv.shape[0], size = sizes[3];
  for (const Arg* each : {&q_gamma, &k_gamma}) op.check_tensor(*each, {qkv.dtype}, {{size}});
  op.check_tensor(cos, {qkv.dtype}, {{tokens, size}, {sizes[0], size}});
  op.check_tensor(sin, {qkv.dtype}, {cos.shape});
  op.check_tensor(index, {kInt64}, {{tokens}});
  const double epsilon = op.arguments()["epsilon"].toDouble();
  op.check(epsilon >= 0, "epsilon must not be negative, got ", epsilon);
  op.check_tensor(q_out, {qkv.dtype}, {{tokens, heads[0] * size}});
  const auto destination = [&](In cache, std::string_view scale, std::string_view offset,
                               int64_t count) {
    Destination to{cache, op.tensor(scale), op.tensor(offset)};
    to.check_scales(op, count, size);
    op.check_rank(cache, 4);
    const Size tile = cache.shape[3];
    op.check(tile > 0 && size % tile == 0, "the last axis of ", cache,
             " must divide the head size ", size);
    op.check_tensor(cache, {to.scale.present() ? kInt8 : qkv.dtype},
                    {{k_cache.shape[0], count * size / tile, k_cache.shape[2], tile}});
    return to;
  };
  const Destination keys = destination(k_cache, "k_scale", "k_offset", heads[1]);
  const Destination values = destination(v_cache, "v_scale", "v_offset", heads[2]);
  const bool wants_all = op.arguments().given("is_output_qkv");
  for (size_t i = 0; Output* each : {&query, &key, &value}) {
    if (wants_all) Op::result(*each, qkv.dtype, {tokens, heads[i++] * size});
  }
  if (op.traces() || tokens == 0) return;

  const Tensors parts =
      qkv->to(at::kFloat).unflatten(1, {sizes[2], size}).split_with_sizes(heads, 1);
  const auto by_token = [&](In angles) {
    return angles->unflatten(0, {sizes[0], -1}).expand({sizes[0], sizes[1], size});
  };
  const auto prepared = [&](const Tensor& part, In gamma) {
    TorchCall call(op.name(), part);
    ops::Tensor y, rstd;
    ops::rms_norm(call, call.dense("qkv", part), call.dense(gamma.name, gamma->to(at::kFloat)),
                  epsilon, y, rstd);
    return rotated_heads(op, call.made(y), by_token(cos), by_token(sin));
  };
  const Tensor query_heads = prepared(parts[0], q_gamma), key_heads = prepared(parts[1], k_gamma);
  q_out->copy_(query_heads.flatten(1));
  const Size block_size = k_cache.shape[2];
  copy_rows(op, *index,
            {{keys.rows(op, key_heads, Scaling::kDivide), k_cache, block_size, k_cache.shape[3]},
             {values.rows(op, parts[2], Scaling::kDivide), v_cache, block_size, v_cache.shape[3]}});
  if (!wants_all) return;
  query = query_heads;
  key = key_heads;
  value = parts[2];
}

void qkv_rms_norm_rope_cache(Op& op, Out query, Out key, Out value) {
  norm_rope_and_cache(op, op.tensor("q_out"), op.tensor("k_cache"), op.tensor("v_cache"), query,
                      key, value);
}

void qkv_rms_norm_rope_cache_functional(Op& op, Out query, Out key, Out value, Out q_out,
                                        Out k_cache, Out v_cache) {
  norm_rope_and_cache(op, copy_into(op, op.tensor("q_out"), q_out),
                      copy_into(op, op.tensor("k_cache"), k_cache),
                      copy_into(op, op.tensor("v_cache"), v_cache), query, key, value);
}

#define ANYNPU_ROPE_CACHE_ARGUMENTS                                                            \
  "(Tensor x, Tensor cos, Tensor sin, Tensor k_cache, Tensor v_cache, Tensor indices, Tensor " \
  "scale_k, Tensor scale_v, int[3] size_splits, *, Tensor? offset_k=None, Tensor? offset_v=None, "
constexpr const char* kRopeCacheOptions =
    "int quant_mode=0, str input_layout=\"BSND\", bool kv_output=False, str "
    "cache_mode=\"contiguous\") -> (Tensor, Tensor, Tensor, Tensor k_cache, Tensor v_cache)";
constexpr const char* kQkvOptions =
    ", int[4] qkv_size, int[3] head_nums, *, Tensor? k_scale=None, Tensor? v_scale=None, Tensor? "
    "k_offset=None, Tensor? v_offset=None, float epsilon=1e-6, str cache_mode='PA_NZ', bool "
    "is_output_qkv=False) -> (Tensor, Tensor, Tensor";
constexpr std::string_view kQkvExample =
    "half(n, 64), half(16), half(16), half(n, 16), half(n, 16), arange(n), half(n, 32), half(2, 1, "
    "8, 16), half(2, 1, 8, 16), [n, 1, 4, 16], [2, 1, 1]";

}  // namespace

const Operator kRopeQuantKvCache({
    .schema = {"npu_rope_quant_kvcache" ANYNPU_ROPE_CACHE_ARGUMENTS, kRopeCacheOptions},
    .summary =
        "Splits `x` into queries, keys and values, and rotates the first two by halves. "
        "Writes `key * scale_k + offset_k` to `k_cache[b]` from `indices[b]` on, and the "
        "values likewise. Returns the queries, if asked the keys and values, and the caches.",
    .examples = "half(n, 2, 32), half(n, 2, 1, 8), half(n, 2, 1, 8), int8(n, 4, 1, 8), int8(n, 4, "
                "1, 8), ints(3, n), full(8), full(8), [16, 8, 8]",
    .body = rope_quant_kvcache,
    .chips = kFromA2,
    .writes = "k_cache v_cache",
    .unsupported = "quant_mode input_layout cache_mode",
    .base_formats = kAllFamilies,
});

const Operator kDequantRopeQuantKvCache({
    .schema = {"npu_dequant_rope_quant_kvcache" ANYNPU_ROPE_CACHE_ARGUMENTS,
               "Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None, ",
               kRopeCacheOptions},
    .summary = "`npu_rope_quant_kvcache` of `x * weight_scale * activation_scale`, for an int32 "
               "`x`. `weight_scale` is required.",
    .examples = "data(ints(9, n, 32)), half(n, 1, 8), half(n, 1, 8), int8(n, 4, 1, 8), int8(n, 4, "
                "1, 8), ints(4, n), full(8), full(8), [16, 8, 8], weight_scale=full(32)",
    .body = dequant_rope_quant_kvcache,
    .chips = kFromA2,
    .writes = "k_cache v_cache",
    .unsupported = "bias quant_mode input_layout cache_mode",
    .base_formats = kAllFamilies,
});

const Operator kQkvRmsNormRopeCache({
    .schema =
        {"npu_qkv_rms_norm_rope_cache(Tensor qkv, Tensor q_gamma, Tensor k_gamma, Tensor cos, "
         "Tensor sin, Tensor index, Tensor(a!) q_out, Tensor(b!) k_cache, Tensor(c!) v_cache",
         kQkvOptions, ")"},
    .summary = "Splits `qkv`, and normalises and rotates each head of the queries and keys. Writes "
               "the queries to `q_out`, and the rest to tiled caches, as `x / scale + offset` if "
               "they are int8. If asked, it returns all three unquantised.",
    .examples = kQkvExample,
    .body = qkv_rms_norm_rope_cache,
    .chips = kFromA2,
    .unsupported = "cache_mode",
});

const Operator kQkvRmsNormRopeCacheFunctional({
    .schema = {"npu_qkv_rms_norm_rope_cache_functional(Tensor qkv, Tensor q_gamma, Tensor k_gamma, "
               "Tensor cos, Tensor sin, Tensor index, Tensor q_out, Tensor k_cache, Tensor v_cache",
               kQkvOptions, ", Tensor, Tensor, Tensor)"},
    .summary = "`npu_qkv_rms_norm_rope_cache` on copies of `q_out` and the caches, which it "
               "returns last.",
    .examples = kQkvExample,
    .body = qkv_rms_norm_rope_cache_functional,
    .chips = kFromA2,
    .unsupported = "cache_mode",
});

}  // namespace anynpu::backend::cache
