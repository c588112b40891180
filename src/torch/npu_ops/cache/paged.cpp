// Keys and values to and from the blocks of a paged cache.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "ops/cache/paged_copy.h"
#include "ops/core/limits.h"
#include "torch/device/formats.h"
#include "torch/npu_ops/cache/rows.h"
#include "torch/npu_ops/core/copies.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/core/record.h"

namespace anynpu::backend::cache {

void copy_rows(Op& op, const Tensor& slots, std::initializer_list<Paged> parts, bool gather) {
  const auto open = [&](In tensor, bool written) {
    return written ? op.in_place(tensor, tensor.rank() - 1) : op.strided(tensor, tensor.rank() - 1);
  };
  const ops::Tensor indices = op.dense("the slots", slots);
  ops::PagedCopy copy{
      .tokens = slots.numel(),
      .slots = {indices.data, indices.dtype},
      .gather = gather,
      .report = op.reporter("a slot must be -1 or within the cache's {bound}, got {value}")};
  for (size_t i = 0; const Paged& part : parts) {
    const ops::Strided rows = open(part.rows, gather), cache = open(part.cache, !gather);
    const int64_t bytes = ops::size_of(part.rows.dtype), width = part.rows.shape.from(1).numel();
    copy.parts.at(i++) = {.rows = rows.tensor.as<char>(),
                          .row_stride = rows.strides[0] * bytes,
                          .row_bytes = width * bytes,
                          .cache = cache.tensor.as<char>(),
                          .blocks = part.cache.shape[0],
                          .block_stride = cache.strides[0] * bytes,
                          .block_size = part.block_size,
                          .tile_bytes = (part.tile > 0 ? part.tile : width) * bytes};
  }
  op.launch(copy);
}

namespace {

// Checks [tokens, heads, head size] against a cache of the plain or the tiled form.
Paged check_part(const Op& op, In rows, In cache, bool tiled) {
  op.check_rank(rows, 3);
  op.check_rank(cache, 4);
  const Size blocks = cache.shape[0], width = rows.shape.from(1).numel();
  const Paged part{rows, cache, cache.shape[tiled ? 2 : 1], tiled ? tile_of(rows.dtype) : 0};
  op.check(!tiled || width % part.tile == 0,
           "for a tiled cache the values of a token must fill tiles of ", part.tile, ", got ",
           rows);
  op.check_tensor(cache, {rows.dtype},
                  {tiled ? Shape{blocks, width / part.tile, part.block_size, part.tile}
                         : Shape{blocks, part.block_size} + rows.shape.from(1)});
  return part;
}

std::array<Paged, 2> check_parts(const Op& op, In key, In value, In key_cache, In value_cache,
                                 bool tiled) {
  std::array parts{check_part(op, key, key_cache, tiled),
                   check_part(op, value, value_cache, tiled)};
  op.check(key.shape[0] == value.shape[0], "key and value must have as many tokens, got ", key,
           " and ", value);
  op.check(key_cache.shape[0] == value_cache.shape[0] && parts[0].block_size == parts[1].block_size,
           "the caches must have the same blocks, got ", key_cache, " and ", value_cache);
  return parts;
}

// A fake tensor has no label, so there the shapes decide.
bool is_tiled(const Op& op, In key, In key_cache, In value_cache) {
  if (!op.traces())
    return is_fractal_nz(format_of(*key_cache)) && is_fractal_nz(format_of(*value_cache));
  return key.rank() == 3 && key_cache.rank() == 4 && key_cache.shape.from(2) != key.shape.from(1);
}

void reshape_and_cache(Op& op, In key, In value, In key_cache, In value_cache, In slots) {
  const auto [keys, values] = check_parts(op, key, value, key_cache, value_cache,
                                          is_tiled(op, key, key_cache, value_cache));
  op.check_tensor(slots, {kInt32}, {{key.shape[0]}});
  if (!op.traces()) copy_rows(op, *slots, {keys, values});
}

void scatter_kv(Op& op, In key, In value, In key_cache, In value_cache, In slots,
                MaybeText cache_mode) {
  const bool tiled =
      op.check_choice("cache_mode", cache_mode.value_or("Norm"), {"Norm", "PA_NZ"}) == 1;
  op.check_tensor(value, {key.dtype});
  const auto [keys, values] = check_parts(op, key, value, key_cache, value_cache, tiled);
  ops::limit_to_newer_chips(op);
  op.limit(rules::kFusedForm, key.dtype != kBool && ops::size_of(key.dtype) <= 4, "key is ",
           key.dtype);
  op.limit(rules::kFusedForm, op.traces() || key.shape[1] == value.shape[1],
           "key and value should have as many heads, got ", key, " and ", value);
  op.check_tensor(slots, kIndices, {{key.shape[0]}});
  if (!op.traces()) copy_rows(op, *slots, {keys, values});
}

void scatter_keys(Op& op, In key, In slots, In key_cache, Out result) {
  const Paged keys = check_part(op, key, key_cache, /*tiled=*/false);
  op.check_tensor(slots, kIndices, {{key.shape[0]}});
  result = *key_cache;
  if (!op.traces()) copy_rows(op, *slots, {keys});
}

void gather_kv(Op& op, In key_cache, In value_cache, In tables, In seq_lens, In key, In value,
               In seq_offset, bool cumulative) {
  const auto [keys, values] = check_parts(op, key, value, key_cache, value_cache,
                                          is_tiled(op, key, key_cache, value_cache));
  op.check_tensor(tables, kIndices);
  op.check_rank(tables, 2);
  const Size items = tables.shape[0];
  op.check_tensor(seq_lens, kIndices, {{cumulative ? items + 1 : items}});
  op.check_optional(seq_offset, kIndices, {{items}});
  if (op.traces() || tables.shape.empty() || keys.block_size == 0) return;

  const int64_t tokens = key.shape[0], columns = tables.shape[1], block_size = keys.block_size;
  const Tensor lengths =
      checked_indices(op, cumulative ? seq_lens->diff() : *seq_lens, {.bound = tokens + 1},
                      "seq_lens must give lengths from 0 to below {bound}, got {value}");
  const Tensor ends =
      checked_indices(op, lengths.cumsum(0), {.bound = tokens + 1, .otherwise = tokens},
                      "seq_lens must add up to fewer than {bound} tokens, got {value}");
  const Tensor token = at::arange(tokens, ends.options()), spare = token >= ends[-1];
  const Tensor item = group_of_rows(ends, tokens).to(at::kLong);
  const Tensor position = token - (ends - lengths).take(item);
  Tensor column = position.floor_divide(block_size);
  if (seq_offset.present()) column += seq_offset->floor_divide(block_size).take(item);
  column = checked_indices(op, column.masked_fill_(spare, 0), {.bound = columns},
                           "seq_lens and seq_offset must stay within the {bound} columns of "
                           "block_tables, got column {value}");
  const Tensor block =
      checked_indices(op, tables->take(column.add(item, columns)).masked_fill_(spare, -1),
                      {.low = -1, .bound = key_cache.shape[0]},
                      "block_tables must name one of the cache's {bound} blocks, got {value}");
  copy_rows(op, slots_in(block, block_size, position % block_size), {keys, values},
            /*gather=*/true);
}

void scatter_kv_functional(Op& op, In key, In value, In key_cache, In value_cache, In slots,
                           MaybeText cache_mode, Out new_key_cache, Out new_value_cache) {
  scatter_kv(op, key, value, copy_into(op, key_cache, new_key_cache),
             copy_into(op, value_cache, new_value_cache), slots, cache_mode);
}

void gather_kv_functional(Op& op, In key_cache, In value_cache, In tables, In seq_lens, In key,
                          In value, In seq_offset, bool cumulative, Out new_key, Out new_value) {
  gather_kv(op, key_cache, value_cache, tables, seq_lens, copy_into(op, key, new_key),
            copy_into(op, value, new_value), seq_offset, cumulative);
}

void reshape_and_cache_keys(Op& op, In key, In key_cache, In slots) {
  op.check_tensor(slots, {kInt32});
  Output unused;
  scatter_keys(op, key, slots, key_cache, unused);
}

void load_kv_into(Op& op, In key_cache, In value_cache, In tables, In seq_lens, In seq_offset,
                  bool cumulative, In key, In value, Out same_key, Out same_value) {
  gather_kv(op, key_cache, value_cache, tables, seq_lens, key, value, seq_offset, cumulative);
  same_key = *key;
  same_value = *value;
}

// It waits for the lengths, which size its results.
void load_kv(Op& op, In key_cache, In value_cache, In tables, In seq_lens, In seq_offset,
             bool cumulative, Out key, Out value) {
  op.check_tensor(seq_lens, {kInt32}, {{seq_lens.numel()}});
  op.check_rank(tables, 2);
  for (const Arg* cache : {&key_cache, &value_cache}) op.check_rank(*cache, 4);
  const Size room = tables.shape[1] * key_cache.shape[1];
  Size tokens = op.traces() ? op.unknown(seq_lens, /*is_size=*/true) : Size(0);
  if (!op.traces() && !seq_lens.shape.empty()) {
    for (const int64_t length : op.read(cumulative ? seq_lens->diff() : *seq_lens)) {
      op.check(length >= 0 && length <= room, "context_lens must give lengths from 0 to ", room,
               ", got ", length);
      tokens = tokens + length;
    }
  }
  const auto rows_of = [&](In cache, Out result) {
    Op::result(result, cache.dtype, Shape{tokens} + cache.shape.from(2));
    if (!op.traces()) result = cache->new_empty(plain(result.shape));
    return Arg{{.dtype = result.dtype, .shape = result.shape, .name = "a result"}, *result};
  };
  gather_kv(op, key_cache, value_cache, tables, seq_lens, rows_of(key_cache, key),
            rows_of(value_cache, value), seq_offset, cumulative);
}

constexpr const char* kLoadKvArguments =
    "(Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *, Tensor? "
    "seq_starts=None, bool cumsum=False";
constexpr std::string_view kScatterKvExample =
    "half(n, 2, 16), half(n, 2, 16), half(8, 16, 2, 16), half(8, 16, 2, 16), order(n), "
    "cache_mode='Norm'";
constexpr std::string_view kGatherKvExample =
    "half(8, 16, 2, 16), half(8, 16, 2, 16), ints(8, n, 2), ints(1, n) + 1, half(n, 2, 16), "
    "half(n, "
    "2, 16), seq_offset=ints(1, n)";

}  // namespace

const Operator kReshapeAndCache({
    .schema = "atb::_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
              "Tensor(b!) value_cache, Tensor slot_indices) -> ()",
    .summary = "Writes each token's key and value to its slot. The caches are tiled if both have "
               "the format `FRACTAL_NZ`.",
    .examples = "half(n, 2, 16), half(n, 2, 16), half(8, 16, 2, 16), half(8, 16, 2, 16), order(n)",
    .body = reshape_and_cache,
});

const Operator kScatterKv({
    .schema = "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) "
              "value_cache, Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? "
              "compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> ()",
    .summary = "Writes each token's key and value to its slot. The caches are tiled, unless "
               "`cache_mode` is `'Norm'` or None.",
    .examples = kScatterKvExample,
    .body = scatter_kv,
    .unsupported = "compress_lens compress_seq_offsets seq_lens",
});

const Operator kScatterKeys({
    .schema = "npu_scatter_pa_cache.value(Tensor key, Tensor slot_mapping, *, Tensor? "
              "compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, "
              "Tensor(a!) key_cache) -> Tensor(a!)",
    .summary = "Writes each token's key to its slot.",
    .examples = "half(n, 2, 16), order(n), key_cache=half(8, 16, 2, 16)",
    .body = scatter_keys,
    .unsupported = "compress_lens compress_seq_offsets seq_lens",
    .base_formats = kAllFamilies,
});

const Operator kGatherKv({
    .schema = "npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables, "
              "Tensor seq_lens, Tensor(a!) key, Tensor(b!) value, *, Tensor? seq_offset=None, bool "
              "is_seq_lens_cumsum=False) -> ()",
    .summary =
        "Fills `key` and `value` from the blocks of each item. Cumulative lengths start with 0.",
    .examples = kGatherKvExample,
    .body = gather_kv,
});

const Operator kScatterKvFunctional({
    .schema =
        "npu_scatter_pa_kv_cache_functional(Tensor key, Tensor value, Tensor key_cache, Tensor "
        "value_cache, Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? "
        "compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> (Tensor, "
        "Tensor)",
    .summary = "`npu_scatter_pa_kv_cache` on copies of the caches, which it returns.",
    .examples = kScatterKvExample,
    .body = scatter_kv_functional,
    .unsupported = "compress_lens compress_seq_offsets seq_lens",
});

const Operator kGatherKvFunctional({
    .schema =
        "npu_gather_pa_kv_cache_functional(Tensor key_cache, Tensor value_cache, Tensor "
        "block_tables, Tensor seq_lens, Tensor key, Tensor value, *, Tensor? seq_offset=None, "
        "bool is_seq_lens_cumsum=False) -> (Tensor, Tensor)",
    .summary = "`npu_gather_pa_kv_cache` on copies of `key` and `value`, which it returns.",
    .examples = kGatherKvExample,
    .body = gather_kv_functional,
});

const Operator kReshapeAndCacheKeys({
    .schema = "atb::_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor "
              "slot_indices) -> ()",
    .summary = "Writes each token's key to its slot.",
    .examples = "half(n, 2, 16), half(8, 16, 2, 16), order(n)",
    .body = reshape_and_cache_keys,
});

const Operator kLoadKv({
    .schema = {"atb::npu_paged_cache_load", kLoadKvArguments, ") -> (Tensor, Tensor)"},
    .summary = "`npu_gather_pa_kv_cache` into new tensors. It waits for the device, to size them.",
    .examples = "half(8, 16, 2, 16), half(8, 16, 2, 16), ints(8, n, 2), ints(3, n) + 1",
    .body = load_kv,
});

const Operator kLoadKvInto({
    .schema = {"atb::npu_paged_cache_load.out", kLoadKvArguments,
               ", Tensor(a!) key, Tensor(b!) value) -> (Tensor(a!), Tensor(b!))"},
    .summary = "`npu_gather_pa_kv_cache`, which returns `key` and `value`.",
    .examples = "half(8, 16, 2, 16), half(8, 16, 2, 16), ints(8, n, 2), ints(1, n) + 1, "
                "key=half(n, 2, 16), value=half(n, 2, 16)",
    .body = load_kv_into,
});

}  // namespace anynpu::backend::cache
