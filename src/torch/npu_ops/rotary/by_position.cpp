// Rotations by angles that are looked up in a cache.

#include <algorithm>
#include <numeric>

#include "ops/core/limits.h"
#include "ops/rotary/kernels.h"
#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/rotary/rotary.h"

namespace anynpu::backend::rotary {
namespace {

void check_lookup(const Op& op, In positions, In query, In key, In cache, Size tokens,
                  int64_t head_size) {
  op.check_tensor(positions, kIndices);
  op.check_tensor(cache, kFloats);
  op.check_rank(cache, 2);
  const Size width = cache.shape[1];
  op.check(!cache.shape.empty() && width % 2 == 0 && width <= head_size,
           "cos_sin_cache must have rows of an even width of at most head_size, got shape ",
           cache.shape, " and head_size ", head_size);
  op.check_tensor(query, kFloats);
  for (const Arg* x : {&query, &key}) {
    op.check_tensor(*x, {query.dtype});
    const bool fits = x->rank() > 1 && x->shape[-1] % head_size == 0;
    const auto holds_tokens = [&](int axis) { return x->shape.before(axis).numel() == tokens; };
    op.check(fits && (holds_tokens(-1) || holds_tokens(-2)), x->name, " must hold heads of size ",
             head_size, " for each of the ", tokens, " positions, got shape ", x->shape);
  }
}

// With one section, and no heads yet.
ops::RotateByPosition rotation(Op& op, In positions, In cache, Size tokens, int64_t head_size,
                               DType dtype, bool neighbours) {
  const ops::Tensor rows = op.dense(positions), angles = op.dense(cache);
  const int64_t frequencies = cache.shape[1] / 2;
  return {.tokens = tokens,
          .head_size = head_size,
          .frequencies = frequencies,
          .neighbours = neighbours,
          .dtype = dtype,
          .cache = {angles.data, angles.dtype},
          .cache_rows = cache.shape[0],
          .positions = {rows.data, rows.dtype},
          .section_sizes = {frequencies},
          .report = op.reporter(
              "positions must be within the {bound} rows of cos_sin_cache, got {value}")};
}

// Both are [tokens, heads * head_size].
ops::RotateByPosition::Heads heads_from(const ops::Strided& x, const ops::Strided& out,
                                        int64_t head_size) {
  return {x.tensor.data, out.tensor.data, x.strides[0], out.strides[0],
          x.tensor.shape[1] / head_size};
}

void limit_mrope(const Op& op, In query, In cache, int64_t head_size, Ints sections, bool plain,
                 std::string_view order) {
  ops::limit_to_newer_chips(op);
  ops::limit_to_dtype_of(op, cache, query);
  const int64_t multiple = query.dtype == kFloat32 ? 16 : 32;
  op.limit(rules::kFusedForm,
           op.traces() || (head_size % multiple == 0 && cache.shape[1] % multiple == 0),
           "head_size and the width of cos_sin_cache should be multiples of ", multiple, ", got ",
           head_size, " and ", cache.shape[1]);
  const c10::IntArrayRef given(sections.data(), sections.size());
  op.limit(rules::kFusedForm,
           plain ? order == "default"
                 : given.equals({16, 24, 24}) || given.equals({24, 20, 20}) ||
                       given.equals({8, 12, 12}) || given.equals({16, 16, 16, 16}),
           "mrope_section is ", given, " and cache_mode ", order);
}

void mrope(Op& op, In positions, In query, In key, In cache, int64_t head_size, Ints sections,
           std::string_view rotary_mode, std::string_view order, Out new_query, Out new_key) {
  const ops::RotaryMode mode = check_mode(op, rotary_mode);
  op.check(order == "default" || order == "interleave",
           "cache_mode only support default or interleave, got '", order, "'");
  const bool plain = std::ranges::all_of(sections, std::logical_not());
  op.check_rank(positions, plain ? 1 : 2);
  op.check_rank(query, 2);
  op.check_rank(key, 2);
  op.check(query.shape[0] == positions.shape[-1] && key.shape[0] == positions.shape[-1],
           "query and key must have a row for each position, got ", query, ", ", key, " and ",
           positions);
  check_lookup(op, positions, query, key, cache, positions.shape[-1], head_size);
  if (!plain) {
    const Size frequencies = cache.shape[1] / 2;
    op.check(
        positions.shape[0] == sections.size() && (sections.size() == 3 || sections.size() == 4),
        "mrope_section needs an entry for each of 3 or 4 rows of positions, got ", sections.size(),
        " for ", positions.shape[0], " rows");
    op.unsupported("cache_mode 'interleave'", order == "interleave" && sections.size() == 4,
                   "with 4 sections");
    const auto fits = [&](int64_t size) { return size >= 0 && size <= frequencies; };
    op.check(std::ranges::all_of(sections, fits) &&
                 std::reduce(sections.begin(), sections.end()) == frequencies,
             "mrope_section must add up to half the width of cos_sin_cache, ", frequencies,
             ", got ", c10::IntArrayRef(sections.data(), sections.size()));
  }
  limit_mrope(op, query, cache, head_size, sections, plain, order);
  Op::result(new_query, query.dtype, query.shape);
  Op::result(new_key, key.dtype, key.shape);
  if (op.traces()) return;

  ops::RotateByPosition rotate = rotation(op, positions, cache, query.shape[0], head_size,
                                          query.dtype, mode != ops::RotaryMode::kHalf);
  if (!plain) std::ranges::copy(sections, rotate.section_sizes.begin());
  rotate.interleaves_sections = !plain && order == "interleave";
  const auto part = [&](In x, Out out) {
    op.output(out, x.dtype, x.shape);
    if (cache.shape[1] != head_size) op.made(out).copy_(*x);
    return heads_from(op.strided(x, 1), ops::Strided(out), head_size);
  };
  rotate.parts = {part(query, new_query), part(key, new_key)};
  op.launch(rotate);
}

void rotary_embedding(Op& op, In positions, In query, In key, int64_t head_size, In cache,
                      bool is_neox_style) {
  op.check_rank(positions, 1, 2);
  check_lookup(op, positions, query, key, cache, positions.numel(), head_size);
  const bool is_partial = cache.shape[1] != head_size;
  op.no_effect("head_size", is_partial && is_neox_style,
               "with is_neox_style: a head is as wide as cos_sin_cache");
  op.limit(rules::kRotaryLayout, !is_partial || is_neox_style,
           "RopeOperation setup failed: head_size is ", head_size, " for ", cache);
  if (op.traces() || positions.shape.empty()) return;

  const int64_t tokens = positions.numel();
  ops::RotateByPosition rotate =
      rotation(op, positions, cache, tokens, head_size, query.dtype, !is_neox_style);
  const std::array given{*query, *key};
  std::array<Tensor, 2> rows;
  for (size_t i = 0; i < given.size(); ++i) {
    rows[i] = given[i].reshape({tokens, given[i].numel() / tokens});
    const ops::Strided both = op.in_place(op.describe("the heads", rows[i]), 1);
    rotate.parts[i] = heads_from(both, both, head_size);
  }
  op.launch(rotate);
  op.write_back();
  for (size_t i = 0; i < given.size(); ++i) {
    if (!rows[i].is_alias_of(given[i])) given[i].copy_(rows[i].view_as(given[i]));
  }
}

}  // namespace

const Operator kMrope({
    .schema = "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int "
              "head_size, *, int[]? mrope_section=None, str? rotary_mode='half', str? "
              "cache_mode='default') -> (Tensor, Tensor)",
    .summary = "Rotates by the rows of `cos_sin_cache` that `positions` name: with "
               "`mrope_section`, one row of positions for each section of the frequencies.",
    .examples = "arange(n), half(n, 32), half(n, 16), half(16, 8), 8\n"
                "ints(16, 3, n), half(n, 32), half(n, 16), half(16, 8), 8, mrope_section=[2, 1, 1]",
    .body = mrope,
    .base_formats = kAllFamilies,
});

const Operator kRotaryEmbedding({
    .schema = "atb::_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int "
              "head_size, Tensor cos_sin_cache, bool is_neox_style) -> ()",
    .summary = "`npu_mrope` without sections, in place.",
    .examples = "arange(n), half(n, 32), half(n, 16), 8, half(16, 8), True",
    .body = rotary_embedding,
});

}  // namespace anynpu::backend::rotary
