// The operators that copy rows to or from indexed places. Each works out a slot for every row, and
// leaves the rest to ops::PagedCopy.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include "ops/cache/paged_copy.h"
#include "ops/norm/rms_norm.h"
#include "runtime/rule_table.h"
#include "torch/device/formats.h"
#include "torch/npu_ops/define.h"
#include "torch/npu_ops/fused/fused.h"

namespace anynpu::backend::fused {
namespace {

constexpr ScalarTypes kIndexTypes = {at::kInt, at::kLong};

// Rows, [tokens, ...], and their cache, [blocks, ...].
struct Part {
  std::string_view rows_name;
  Tensor rows;
  std::string_view cache_name;
  Tensor cache;
  int64_t block_size = 1;
  int64_t tile = 0;  // In values; 0 for the plain layout.
};

// The parts have been checked.
void copy_rows(Composition& call, const Tensor& slots, std::initializer_list<Part> parts,
               bool gather = false) {
  InPlace in_place(call);
  const auto open = [&](std::string_view argument, const Tensor& tensor, bool written) {
    return written ? in_place.add(argument, tensor, tensor.dim() - 1)
                   : call.strided(argument, tensor, tensor.dim() - 1);
  };
  const ops::Tensor indices = call.input("the indices", slots);
  ops::PagedCopy copy{
      .tokens = slots.numel(), .slots = {indices.data, indices.dtype}, .gather = gather};
  for (size_t i = 0; const Part& part : parts) {
    const ops::Strided rows = open(part.rows_name, part.rows, gather);
    const ops::Strided cache = open(part.cache_name, part.cache, !gather);
    const int64_t bytes = part.rows.element_size();
    const int64_t width = c10::multiply_integers(part.rows.sizes().slice(1));
    copy.parts.at(i++) = {.rows = rows.tensor.as<char>(),
                          .row_stride = rows.strides[0] * bytes,
                          .row_bytes = width * bytes,
                          .cache = cache.tensor.as<char>(),
                          .blocks = part.cache.size(0),
                          .block_stride = cache.strides[0] * bytes,
                          .block_size = part.block_size,
                          .tile_bytes = (part.tile > 0 ? part.tile : width) * bytes};
  }
  call.launch(copy);
  in_place.finish();
}

// group * size + index, or a negative number where the index is not within the size.
Tensor slots_in(const Tensor& group, int64_t size, const Tensor& index) {
  return (group * size + index).masked_fill_((index < 0) | (index >= size), -1);
}

int64_t tile_of(const Tensor& cache) { return cache.element_size() == 1 ? 32 : 16; }

// Checks [tokens, heads, head size] against a cache of the plain or the tiled form.
Part check_part(const Composition& call, Part part, bool tiled) {
  call.expect_rank(part.rows_name, part.rows, 3, 3);
  call.expect_rank(part.cache_name, part.cache, 4, 4);
  const int64_t blocks = part.cache.size(0);
  const int64_t heads = part.rows.size(1);
  const int64_t head_size = part.rows.size(2);
  part.block_size = part.cache.size(tiled ? 2 : 1);
  std::array<c10::SymInt, 4> shape{blocks, part.block_size, heads, head_size};
  if (tiled) {
    part.tile = tile_of(part.rows);
    call.check(heads * head_size % part.tile == 0,
               "for a tiled cache the values of a token must fill tiles of ", part.tile, ", got ",
               part.rows_name, ' ', part.rows.sizes());
    shape = {blocks, heads * head_size / part.tile, part.block_size, part.tile};
  }
  call.expect(part.cache_name, part.cache, {part.rows.scalar_type()}, {shape});
  return part;
}

// The keys and values of some tokens, and their caches.
struct KeyValue {
  KeyValue(const Composition& call, const Tensor& key, const Tensor& value, const Tensor& key_cache,
           const Tensor& value_cache, bool tiled)
      : keys(check_part(call, {"key", key, "key_cache", key_cache}, tiled)),
        values(check_part(call, {"value", value, "value_cache", value_cache}, tiled)) {
    call.check(key.size(0) == value.size(0), "key and value must have as many tokens, got key ",
               key.sizes(), " and value ", value.sizes());
    call.check(key_cache.size(0) == value_cache.size(0) && keys.block_size == values.block_size,
               "the caches must have the same blocks, got key_cache ", key_cache.sizes(),
               " and value_cache ", value_cache.sizes());
  }

  Part keys;
  Part values;
};

bool labelled_tiled(const Tensor& key_cache, const Tensor& value_cache) {
  const auto tiled = [](const Tensor& cache) {
    return cache.is_privateuseone() && cache.has_storage() && is_fractal_nz(format_of(cache));
  };
  return tiled(key_cache) && tiled(value_cache);
}

void reshape_and_cache(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                       const Tensor& value_cache, const Tensor& slots) {
  Composition call("_npu_reshape_and_cache", "key", key);
  const KeyValue kv(call, key, value, key_cache, value_cache,
                    labelled_tiled(key_cache, value_cache));
  call.expect("slot_indices", slots, {at::kInt}, {{key.size(0)}});
  copy_rows(call, slots, {kv.keys, kv.values});
}

void scatter_pa_kv_cache(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                         const Tensor& value_cache, const Tensor& slots,
                         const MaybeTensor& compress_lens, const MaybeTensor& compress_seq_offsets,
                         const MaybeTensor& seq_lens, std::optional<std::string_view> cache_mode) {
  Composition call("npu_scatter_pa_kv_cache", "key", key);
  call.unsupported("compress_lens", is_given(compress_lens));
  call.unsupported("compress_seq_offsets", is_given(compress_seq_offsets));
  call.unsupported("seq_lens", is_given(seq_lens));
  const std::string_view mode = cache_mode.value_or("Norm");
  call.check(mode == "Norm" || mode == "PA_NZ", "cache_mode must be Norm or PA_NZ, got '", mode,
             "'");
  call.expect("value", value, {key.scalar_type()});
  const KeyValue kv(call, key, value, key_cache, value_cache, mode == "PA_NZ");
  call.expect("slot_mapping", slots, kIndexTypes, {{key.size(0)}});
  copy_rows(call, slots, {kv.keys, kv.values});
}

void gather_pa_kv_cache(const Tensor& key_cache, const Tensor& value_cache, const Tensor& tables,
                        const Tensor& seq_lens, const Tensor& key, const Tensor& value,
                        const MaybeTensor& seq_offset, bool cumulative) {
  Composition call("npu_gather_pa_kv_cache", "key_cache", key_cache);
  const KeyValue kv(call, key, value, key_cache, value_cache,
                    labelled_tiled(key_cache, value_cache));
  call.expect("block_tables", tables, kIndexTypes);
  call.expect_rank("block_tables", tables, 2, 2);
  const int64_t items = tables.size(0);
  const int64_t columns = tables.size(1);
  const int64_t block_size = kv.keys.block_size;
  call.expect("seq_lens", seq_lens, kIndexTypes, {{cumulative ? items + 1 : items}});
  call.expect_if_given("seq_offset", given(seq_offset), kIndexTypes, {{items}});
  if (tables.numel() == 0 || block_size == 0) return;

  const Tensor lengths = (cumulative ? seq_lens.diff() : seq_lens).to(at::kLong);
  const Tensor ends = lengths.cumsum(0);
  const Tensor token = at::arange(key.size(0), ends.options());
  const Tensor item = at::searchsorted(ends, token, false, /*right=*/true).clamp_max_(items - 1);
  const Tensor position = token - (ends - lengths).take(item);
  Tensor column = position.floor_divide(block_size);
  if (is_given(seq_offset)) column += seq_offset->floor_divide(block_size).take(item);
  const Tensor entry = slots_in(item, columns, column);
  const Tensor slots = tables.take(entry).to(at::kLong) * block_size + position % block_size;
  slots.masked_fill_((entry < 0) | (token >= ends[-1]), -1);
  copy_rows(call, slots, {kv.keys, kv.values}, /*gather=*/true);
}

// Where npu_kv_rmsnorm_rope_cache puts each of [items, length] tokens.
Tensor latent_slots(const Composition& call, const Tensor& index, std::string_view mode,
                    int64_t items, int64_t length, int64_t block_size) {
  if (mode == "Norm") {
    call.expect("index", index, {at::kLong}, {{items, length}});
    return slots_in(at::arange(items, index.options()).unsqueeze(1), block_size, index);
  }
  if (!mode.starts_with("PA_BLK")) {
    call.expect("index", index, {at::kLong}, {{items * length}, {items, length}});
    return index;
  }
  // The index has the first slot of each block that an item fills.
  call.check(block_size > 0, "the blocks of k_cache must not be empty");
  const int64_t blocks = (length + block_size - 1) / block_size;
  call.expect("index", index, {at::kLong}, {{items * blocks}});
  const Tensor first = index.reshape({items, blocks, 1}).floor_divide(block_size) * block_size;
  return (first + at::arange(block_size, index.options())).flatten(1).narrow(1, 0, length);
}

Tensors4 kv_rmsnorm_rope_cache(const Tensor& kv, const Tensor& gamma, const Tensor& cos,
                               const Tensor& sin, const Tensor& index, const Tensor& k_cache,
                               const Tensor& ckv_cache, const MaybeTensor& k_rope_scale,
                               const MaybeTensor& c_kv_scale, const MaybeTensor& k_rope_offset,
                               const MaybeTensor& c_kv_offset, const MaybeTensor& v, double epsilon,
                               std::string_view mode, bool /*is_output_kv*/) {
  Composition call("npu_kv_rmsnorm_rope_cache", "kv", kv);
  call.unsupported("k_rope_offset", is_given(k_rope_offset));
  call.unsupported("c_kv_offset", is_given(c_kv_offset));
  call.unsupported("v", is_given(v));
  const bool tiled = mode == "PA_NZ" || mode == "PA_BLK_NZ";
  const bool paged = tiled || mode == "PA" || mode == "PA_BNSD" || mode == "PA_BLK_BNSD";
  call.check(paged || mode == "Norm",
             "cache_mode must be Norm, PA, PA_BNSD, PA_NZ, PA_BLK_BNSD or PA_BLK_NZ, got '", mode,
             "'");
  const bool quantized = is_given(k_rope_scale);
  call.check(quantized == is_given(c_kv_scale),
             "k_rope_scale and c_kv_scale must be given together");
  call.expect("kv", kv, kHalfTypes);
  call.expect("gamma", gamma, {kv.scalar_type()});
  call.check(kv.dim() == 4 && kv.size(1) == 1 && gamma.dim() == 1 && gamma.size(0) < kv.size(3),
             "kv must be [B, 1, S, D] with D above the length of gamma, got kv ", kv.sizes(),
             " and gamma ", gamma.sizes());
  call.limit(rules::kLatentAttentionShape, kv.size(3) == 576 && gamma.size(0) == 512,
             "kv has shape ", kv.sizes(), " and gamma ", gamma.sizes());
  call.expect_rank("k_cache", k_cache, 4, 4);
  const int64_t items = kv.size(0);
  const int64_t length = kv.size(2);
  const int64_t block_size = k_cache.size(paged ? 1 : 2);

  // Values that will be quantised are not rounded before that.
  const c10::ScalarType precision = quantized ? at::kFloat : kv.scalar_type();
  const std::vector<Tensor> halves =
      kv.to(precision).split_with_sizes({gamma.size(0), kv.size(3) - gamma.size(0)}, 3);
  ops::Tensor y;
  ops::Tensor rstd;
  ops::rms_norm(call, call.input("kv", halves[0]), call.input("gamma", gamma.to(precision)),
                epsilon, y, rstd);
  const Tensor latent = call.result(y);
  const Tensor rope = deinterleave_and_rotate(call, halves[1], cos, sin);

  const auto part = [&](const Tensor& values, std::string_view cache_name, const Tensor& cache,
                        std::string_view scale_name, const MaybeTensor& scale) -> Part {
    const int64_t width = values.size(3);
    Tensor rows = values.flatten(0, 2);
    if (quantized) {
      call.expect(scale_name, *scale, {at::kFloat}, {{width}});
      rows = (rows * *scale).round_().clamp_(-128, 127).to(at::kChar);
    }
    call.expect(
        cache_name, cache, {rows.scalar_type()},
        {{paged ? k_cache.size(0) : items, paged ? block_size : 1, paged ? 1 : block_size, width}});
    call.check(!tiled || width % tile_of(cache) == 0, "the last axis of a tiled ", cache_name,
               " must be a multiple of ", tile_of(cache), ", got shape ", cache.sizes());
    return {"kv", rows, cache_name, cache, block_size, tiled ? tile_of(cache) : 0};
  };
  copy_rows(call, latent_slots(call, index, mode, items, length, block_size),
            {part(rope, "k_cache", k_cache, "k_rope_scale", k_rope_scale),
             part(latent, "ckv_cache", ckv_cache, "c_kv_scale", c_kv_scale)});
  return {as_result(k_cache), as_result(ckv_cache), rope.to(kv.scalar_type()),
          latent.to(kv.scalar_type())};
}

// Writes `updates` to the slots of self, whose first `axes` axes number them.
void scatter_rows(Composition& call, const Tensor& self, int64_t axes, const Tensor& slots,
                  const Tensor& updates) {
  const int64_t width = c10::multiply_integers(self.sizes().slice(axes));
  const int64_t block_size = c10::multiply_integers(self.sizes().slice(1, axes - 1));
  copy_rows(call, slots,
            {{"updates", updates.reshape({slots.numel(), width}), "self", self, block_size}});
}

Tensor& scatter_nd_update_in_place(Tensor& self, const Tensor& indices, const Tensor& updates) {
  Composition call("npu_scatter_nd_update", "self", self);
  call.expect("indices", indices, kIndexTypes);
  const int64_t axes = indices.dim() > 0 ? indices.size(-1) : 0;
  call.check(axes >= 1 && axes <= self.dim(),
             "the last axis of indices must address leading axes of self, got indices ",
             indices.sizes(), " and self ", self.sizes());
  std::vector<c10::SymInt> shape = indices.sym_sizes().slice(0, indices.dim() - 1).vec();
  shape.insert(shape.end(), self.sym_sizes().begin() + axes, self.sym_sizes().end());
  call.expect("updates", updates, {self.scalar_type()}, {shape});

  Tensor slots = indices.select(-1, 0);
  for (int64_t axis = 1; axis < axes; ++axis) {
    const Tensor outer = slots.to(at::kLong).clamp(-1, self.numel());  // Lest the product wrap.
    slots = slots_in(outer, self.size(axis), indices.select(-1, axis));
  }
  scatter_rows(call, self, axes, slots, updates);
  return self;
}

Tensor& scatter_update_in_place(Tensor& self, const Tensor& indices, const Tensor& updates,
                                int64_t axis) {
  Composition call("scatter_update", "self", self);
  call.expect_rank("self", self, 2, ops::Shape::kMaxRank);
  call.expect_rank("updates", updates, self.dim(), self.dim());
  call.check(axis != 0 && axis > -self.dim() && axis < self.dim(),
             "axis must be an axis of self other than the first, got axis ", axis, " and self ",
             self.sizes());
  axis = c10::maybe_wrap_dim(axis, self.dim());
  const int64_t items = updates.size(0);
  std::vector<c10::SymInt> shape = self.sym_sizes().vec();
  shape[0] = std::min(items, self.size(0));
  shape[axis] = std::min(updates.size(axis), self.size(axis));
  call.expect("indices", indices, kIndexTypes, {{items}, {items, 2}});
  if (indices.dim() == 2) shape[0] = items;
  call.expect("updates", updates, {self.scalar_type()}, {shape});

  const auto count = [&](int64_t size) {
    return at::arange(size, indices.options().dtype(at::kLong));
  };
  const Tensor wide = indices.to(at::kLong);
  const Tensor item = wide.dim() == 1 ? count(items) : wide.select(1, 0).clamp(-1, self.size(0));
  const Tensor start = wide.dim() == 1 ? wide : wide.select(1, 1);
  const int64_t lines = c10::multiply_integers(self.sizes().slice(1, axis - 1));
  const Tensor line = item.view({items, 1, 1}) * lines + count(lines).unsqueeze(1);
  const Tensor position = start.view({items, 1, 1}) + count(updates.size(axis));
  scatter_rows(call, self, axis + 1, slots_in(line, self.size(axis), position), updates);
  return self;
}

Tensor copy_of(std::string_view op, const Tensor& self) {
  npu_device_of(op, "self", self);
  return self.clone(c10::MemoryFormat::Contiguous);
}

Tensor scatter_nd_update(const Tensor& self, const Tensor& indices, const Tensor& updates) {
  Tensor copy = copy_of("npu_scatter_nd_update", self);
  return scatter_nd_update_in_place(copy, indices, updates);
}

Tensor scatter_update(const Tensor& self, const Tensor& indices, const Tensor& updates,
                      int64_t axis) {
  Tensor copy = copy_of("scatter_update", self);
  return scatter_update_in_place(copy, indices, updates, axis);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  define(m,
         "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) "
         "value_cache, Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? "
         "compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> ()",
         TORCH_FN(scatter_pa_kv_cache));
  define(m,
         "npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor "
         "seq_lens, Tensor(a!) key, Tensor(b!) value, *, Tensor? seq_offset=None, bool "
         "is_seq_lens_cumsum=False) -> ()",
         TORCH_FN(gather_pa_kv_cache));
  define(m, "npu_scatter_nd_update(Tensor self, Tensor indices, Tensor updates) -> Tensor",
         TORCH_FN(scatter_nd_update));
  define(m, "npu_scatter_nd_update_(Tensor(a!) self, Tensor indices, Tensor updates) -> Tensor(a!)",
         TORCH_FN(scatter_nd_update_in_place));
  define(m, "scatter_update(Tensor self, Tensor indices, Tensor updates, int axis) -> Tensor",
         TORCH_FN(scatter_update));
  define(m,
         "scatter_update_(Tensor(a!) self, Tensor indices, Tensor updates, int axis) -> Tensor(a!)",
         TORCH_FN(scatter_update_in_place));

  // Not marked as fit for torch.compile, since the schema does not declare the writes.
  m.def(
      "npu_kv_rmsnorm_rope_cache(Tensor kv, Tensor gamma, Tensor cos, Tensor sin, Tensor index, "
      "Tensor k_cache, Tensor ckv_cache, *, Tensor? k_rope_scale=None, Tensor? c_kv_scale=None, "
      "Tensor? k_rope_offset=None, Tensor? c_kv_offset=None, Tensor? v=None, float epsilon=1e-5, "
      "str cache_mode='Norm', bool is_output_kv=False) -> (Tensor, Tensor, Tensor, Tensor)");
  m.impl("npu_kv_rmsnorm_rope_cache", c10::DispatchKey::PrivateUse1,
         TORCH_FN(kv_rmsnorm_rope_cache));
}

TORCH_LIBRARY_FRAGMENT(atb, m) {
  define(m,
         "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) "
         "value_cache, Tensor slot_indices) -> ()",
         TORCH_FN(reshape_and_cache));
}

}  // namespace anynpu::backend::fused
