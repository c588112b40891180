#include "ops/rotary/rotary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <numeric>

#include "runtime/rule_table.h"
#include "torch/npu_ops/define.h"
#include "torch/npu_ops/fused/fused.h"

namespace anynpu::backend::fused {
namespace {

using ops::RotaryMode;

RotaryMode mode_of(const TorchCall& call, std::string_view name) {
  call.check(name == "half" || name == "interleave", "The rotary_mode of ", call.name(),
             " should be half or interleave, but got '", name, "'");
  return name == "half" ? RotaryMode::kHalf : RotaryMode::kInterleave;
}

// Casts cos and sin to the dtype of x.
ops::Angles angles_for(Composition& call, const Tensor& x, const Tensor& cos, const Tensor& sin,
                       RotaryMode mode) {
  const auto angle = [&](std::string_view argument, const Tensor& tensor) {
    call.expect(argument, tensor, kFloatTypes);
    return call.strided(argument, tensor.dtype() == x.dtype() ? tensor : tensor.to(x.dtype()), 1);
  };
  return {angle("cos", cos), angle("sin", sin), mode};
}

Tensor rotated(Composition& call, const Tensor& x, const Tensor& cos, const Tensor& sin,
               RotaryMode mode) {
  ops::Tensor y;
  ops::rotate(call, call.strided("x", x, 1), angles_for(call, x, cos, sin, mode), y);
  return call.result(y);
}

// Changes neither unless both are valid.
void rotate_both(Composition& call, const Tensor& query, const Tensor& key,
                 const ops::Angles& angles) {
  InPlace in_place(call);
  const std::array both{in_place.add("query", query, 1), in_place.add("key", key, 1)};
  ops::check_rotation(call, both[1].tensor, angles);
  for (const ops::Strided& x : both) ops::rotate_in_place(call, x, angles);
  in_place.finish();
}

Tensor rotary_mul(const Tensor& self, const Tensor& cos, const Tensor& sin, std::string_view mode,
                  const MaybeTensor& rotate) {
  Composition call("npu_rotary_mul", "self", self);
  if (!is_given(rotate)) return rotated(call, self, cos, sin, mode_of(call, mode));

  ops::check_rotation(call, call.strided("self", self, 1).tensor,
                      angles_for(call, self, cos, sin, mode_of(call, mode)));
  call.expect("rotate", *rotate, kFloatTypes, {{self.size(-1), self.size(-1)}});
  return rotate_by_matrix(self, cos, sin, *rotate);
}

// Without x, only dx is computed.
Tensors3 rotary_mul_grads(const Tensor& grad, const Tensor& x, const Tensor& cos, const Tensor& sin,
                          std::string_view mode) {
  Composition call("npu_rotary_mul_backward", "grad", grad);
  ops::Tensor dx;
  ops::Tensor dcos;
  ops::Tensor dsin;
  ops::rotate_grad(call, call.strided("grad", grad, 1),
                   angles_for(call, grad, cos, sin, mode_of(call, mode)),
                   call.strided("self", x, 1), dx, dcos, dsin);
  return {call.result(dx), call.result(dcos), call.result(dsin)};
}

Tensors3 rotary_mul_backward(const Tensor& grad, const Tensor& self, const Tensor& cos,
                             const Tensor& sin, std::string_view mode) {
  npu_device_of("npu_rotary_mul_backward", "self", self);
  return rotary_mul_grads(grad, self, cos, sin, mode);
}

Tensor rotary_mul_input_grad(const Tensor& grad, const Tensor& cos, const Tensor& sin,
                             std::string_view mode) {
  return std::get<0>(rotary_mul_grads(grad, {}, cos, sin, mode));
}

Tensors2 apply_rotary_pos_emb(const Tensor& query, const Tensor& key, const Tensor& cos,
                              const Tensor& sin, std::string_view layout, std::string_view mode) {
  Composition call("npu_apply_rotary_pos_emb", "query", query);
  call.check(mode == "half" || mode == "interleave" || mode == "quarter",
             "rotary_mode must be half, interleave or quarter, got '", mode, "'");
  const int64_t rank = layout == "TND" ? 3 : 4;
  const int64_t head_axis = layout == "BNSD" ? -3 : -2;
  call.expect("query", query, kFloatTypes);
  call.expect_rank("query", query, rank, rank);
  call.expect("key", key, {query.scalar_type()});
  call.expect_rank("key", key, rank, rank);
  call.expect("cos", cos, {query.scalar_type()});
  call.expect("sin", sin, {query.scalar_type()}, {cos.sym_sizes()});
  call.check(cos.dim() == rank && cos.size(head_axis) == 1, "cos must be ", rank,
             "-D with 1 on the head axis of layout ", layout, ", got shape ", cos.sizes());
  call.limit(rules::kRotaryPosEmbForm,
             mode == "half" && layout != "BNSD" && layout != "SBND" &&
                 (query.size(-1) == 64 || query.size(-1) == 128),
             "layout is ", layout, ", rotary_mode ", mode, " and the head size ", query.size(-1));

  const RotaryMode pairs = mode == "quarter" ? RotaryMode::kQuarter : mode_of(call, mode);
  rotate_both(call, query, key, angles_for(call, query, cos, sin, pairs));
  return {as_result(query), as_result(key)};
}

Tensor interleave_rope(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  Composition call("npu_interleave_rope", "x", x);
  call.expect("x", x, kFloatTypes);
  call.expect_rank("x", x, 4, 4);
  call.limit(rules::kLatentAttentionShape, x.size(-1) == 64, "x has shape ", x.sizes());
  return deinterleave_and_rotate(call, x, cos, sin);
}

// The rows of the cache that `positions` name, as [*positions.shape, 2, frequencies].
Tensor look_up_angles(const Composition& call, const Tensor& positions, const Tensor& cache,
                      int64_t head_size) {
  call.expect("positions", positions, {at::kLong, at::kInt});
  call.expect("cos_sin_cache", cache, kFloatTypes);
  call.expect_rank("cos_sin_cache", cache, 2, 2);
  const int64_t width = cache.size(1);
  call.check(width > 0 && width % 2 == 0 && width <= head_size,
             "cos_sin_cache must have an even width of at most head_size, got shape ",
             cache.sizes(), " and head_size ", head_size);
  return cache.index_select(0, positions.flatten())
      .unflatten(1, {2, width / 2})
      .unflatten(0, positions.sizes());
}

// Each frequency takes its angles from one row of positions.
Tensor merge_sections(const Composition& call, const Tensor& angles, at::IntArrayRef sections,
                      bool interleaved) {
  const int64_t frequencies = angles.size(-1);
  const auto fits = [&](int64_t size) { return size >= 0 && size <= frequencies; };
  call.check(
      angles.size(0) == std::ssize(sections) && (sections.size() == 3 || sections.size() == 4),
      "mrope_section needs an entry for each of 3 or 4 rows of positions, got ", sections, " for ",
      angles.size(0), " rows");
  call.check(std::ranges::all_of(sections, fits) &&
                 std::reduce(sections.begin(), sections.end()) == frequencies,
             "mrope_section must add up to half the width of cos_sin_cache, ", frequencies,
             ", got ", sections);

  Tensor merged = angles[0];
  int64_t begin = sections[0];
  for (int64_t row = 1; row < (interleaved ? 3 : angles.size(0)); begin += sections[row++]) {
    const auto section = [&](const Tensor& all) {
      return interleaved ? all.slice(-1, row, 3 * sections[1], 3)
                         : all.narrow(-1, begin, sections[row]);
    };
    section(merged).copy_(section(angles[row]));
  }
  return merged;
}

// Rotates the start of each head in place. `angles` is [tokens, 2, frequencies].
void rotate_heads(Composition& call, const Tensor& query, const Tensor& key, const Tensor& angles,
                  int64_t head_size, RotaryMode mode) {
  const int64_t tokens = angles.size(0);
  const int64_t width = 2 * angles.size(2);
  const auto heads_of = [&](std::string_view argument, const Tensor& x) {
    call.expect(argument, x, {query.scalar_type()});
    const int64_t heads = tokens > 0 ? x.numel() / tokens / head_size : 0;
    call.check(
        x.dim() > 1 && x.size(-1) % head_size == 0 && tokens * heads * head_size == x.numel(),
        argument, " must hold heads of size ", head_size, " for each of the ", tokens,
        " positions, got shape ", x.sizes());
    return x.reshape({tokens, heads, head_size});
  };
  call.expect("query", query, kFloatTypes);
  const Tensor query_heads = heads_of("query", query);
  const Tensor key_heads = heads_of("key", key);

  // Both values of a pair get its angle.
  const Tensor cast = angles.to(query.scalar_type()).unsqueeze(mode == RotaryMode::kHalf ? 2 : 3);
  const Tensor full =
      at::cat({cast, cast}, mode == RotaryMode::kHalf ? 2 : 3).reshape({tokens, 2, width});
  rotate_both(call, query_heads.narrow(2, 0, width), key_heads.narrow(2, 0, width),
              angles_for(call, query, full.narrow(1, 0, 1), full.narrow(1, 1, 1), mode));
  for (const auto& [x, heads] : {std::tie(query, query_heads), std::tie(key, key_heads)}) {
    if (!heads.is_alias_of(x)) x.copy_(heads.view_as(x));
    mark_written(call.name(), x);
  }
}

Tensors2 mrope(const Tensor& positions, const Tensor& query, const Tensor& key, const Tensor& cache,
               int64_t head_size, at::OptionalIntArrayRef section,
               std::optional<std::string_view> rotary_mode,
               std::optional<std::string_view> cache_mode) {
  Composition call("npu_mrope", "query", query);
  const RotaryMode mode = mode_of(call, rotary_mode.value_or("half"));
  const std::string_view order = cache_mode.value_or("default");
  call.check(order == "default" || order == "interleave",
             "cache_mode only support default or interleave, got '", order, "'");
  const bool plain = !section || std::ranges::all_of(*section, std::logical_not());
  call.expect_rank("positions", positions, plain ? 1 : 2, plain ? 1 : 2);
  call.expect_rank("query", query, 2, 2);
  call.expect_rank("key", key, 2, 2);
  call.check(query.size(0) == positions.size(-1) && key.size(0) == positions.size(-1),
             "query and key must have a row for each position, got query ", query.sizes(), ", key ",
             key.sizes(), " and positions ", positions.sizes());

  Tensor angles = look_up_angles(call, positions, cache, head_size);
  if (!plain) angles = merge_sections(call, angles, *section, order == "interleave");
  const Tensor new_query = query.clone(c10::MemoryFormat::Contiguous);
  const Tensor new_key = key.clone(c10::MemoryFormat::Contiguous);
  rotate_heads(call, new_query, new_key, angles, head_size, mode);
  return {new_query, new_key};
}

void rotary_embedding(const Tensor& positions, const Tensor& query, const Tensor& key,
                      int64_t head_size, const Tensor& cache, bool is_neox_style) {
  Composition call("_npu_rotary_embedding", "query", query);
  call.expect_rank("positions", positions, 1, 2);
  rotate_heads(call, query, key, look_up_angles(call, positions.flatten(), cache, head_size),
               head_size, is_neox_style ? RotaryMode::kHalf : RotaryMode::kInterleave);
}

}  // namespace

Tensor rotate_by_matrix(const Tensor& x, const Tensor& cos, const Tensor& sin,
                        const Tensor& matrix) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const auto wide = [&](const Tensor& tensor) { return tensor.to(x.scalar_type()).to(at::kFloat); };
  const Tensor values = wide(x);
  return (values * wide(cos) + values.matmul(wide(matrix)) * wide(sin))
      .to(x.scalar_type())
      .contiguous();
}

Tensor deinterleave_and_rotate(Composition& call, const Tensor& x, const Tensor& cos,
                               const Tensor& sin) {
  call.check(x.size(-1) % 2 == 0, "the part to rotate must have an even width, got shape ",
             x.sizes());
  const Tensor halves = x.unflatten(-1, {x.size(-1) / 2, 2}).mT().flatten(-2);
  return rotated(call, halves, cos, sin, RotaryMode::kHalf);
}

TORCH_LIBRARY_FRAGMENT(npu, m) {
  define(m,
         "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? "
         "rotate=None) -> Tensor",
         TORCH_FN(rotary_mul));
  define(m,
         "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, str "
         "rotary_mode='half') -> (Tensor, Tensor, Tensor)",
         TORCH_FN(rotary_mul_backward));
  define(m, "npu_interleave_rope(Tensor x, Tensor cos, Tensor sin) -> Tensor",
         TORCH_FN(interleave_rope));
  define(m,
         "npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, int "
         "head_size, *, int[]? mrope_section=None, str? rotary_mode='half', str? "
         "cache_mode='default') -> (Tensor, Tensor)",
         TORCH_FN(mrope));

  // Not marked as fit for torch.compile, since the schema does not declare the writes.
  m.def(
      "npu_apply_rotary_pos_emb(Tensor query, Tensor key, Tensor cos, Tensor sin, str "
      "layout='BSND', str rotary_mode='half') -> (Tensor, Tensor)");
  m.impl("npu_apply_rotary_pos_emb", c10::DispatchKey::PrivateUse1, TORCH_FN(apply_rotary_pos_emb));
}

TORCH_LIBRARY_FRAGMENT(atb, m) {
  define(m,
         "_npu_rotary_embedding(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, "
         "Tensor cos_sin_cache, bool is_neox_style) -> ()",
         TORCH_FN(rotary_embedding));
}

TORCH_LIBRARY_FRAGMENT(anynpu, m) {
  define(m, "_rotary_mul_input_grad(Tensor grad, Tensor r1, Tensor r2, str rotary_mode) -> Tensor",
         TORCH_FN(rotary_mul_input_grad));
}

}  // namespace anynpu::backend::fused
