// Each of PyTorch's fused attention kernels has its own layouts, masks and limits.

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>

#include "runtime/devices.h"
#include "torch/maybe_tensor.h"
#include "torch/npu_ops/attention/tile.h"

namespace anynpu::backend::attention::fused {
namespace {

constexpr int64_t kMaxGpuHeadSize = 256;
constexpr int64_t kMaxCudnnHeadSize = 128;
// cuDNN compiles a kernel for each new shape, which only long sequences pay back.
constexpr int64_t kMinCudnnRows = 512;
// These kernels give only the logsumexp. That of scores this many times as large is, once divided
// again, within log(keys) / kSharpening of their maximum.
constexpr double kSharpening = 0x1p32;

// The kernels want one head size for keys and values. Padding with zeros changes no score.
int64_t head_size_for(const Problem& problem) {
  const int64_t size = std::max(problem.query.size(3), problem.value.size(3));
  if (engine_kind() == EngineKind::kHost) return size;
  // Some GPUs have no backward kernel for the sizes in between.
  if (size > 192) return std::max(size, kMaxGpuHeadSize);
  return aligned_head_size(size);
}

struct Operands {
  at::Tensor query, key, value;
  double scale;
  MaybeTensor mask;  // To be added to the scores. It includes the band.
};

at::Tensor additive_mask(const Problem& problem, const Tile& tile) {
  const at::Tensor hidden = tile.scores_of(problem.hidden);
  const int64_t row_step = (tile.keys.size + 15) / 16 * 16;  // A GPU wants its rows aligned.
  at::Tensor mask =
      problem.query.new_zeros({hidden.size(0), hidden.size(1), tile.rows.size, row_step})
          .narrow(3, 0, tile.keys.size);
  tile.hide(mask, problem.hidden);
  return mask;
}

Operands operands_of(const Problem& problem, const Tile& span) {
  const int64_t size = head_size_for(problem);
  return {prepared(span.rows_of(problem.query), size), prepared(span.keys_of(problem.key), size),
          prepared(span.keys_of(problem.value), size), problem.scale,
          problem.hidden.defined() ? MaybeTensor(additive_mask(problem, span)) : std::nullopt};
}

// FlashAttention on a GPU. Its window is aligned to the bottom right, and -1 is no bound.
struct Window {
  int64_t left = -1;
  int64_t right = -1;
};

// Whether the window shows the same scores of the tile as its band does.
bool fits(const Window& window, const Tile& tile) {
  const int64_t offset = tile.keys.size - tile.rows.size;
  const Band band{window.left < 0 ? -Band::kUnbounded : offset - window.left,
                  window.right < 0 ? Band::kUnbounded : offset + window.right};
  const auto cut = [&](int64_t bound) {
    return std::clamp(bound, 1 - tile.rows.size, tile.keys.size - 1);
  };
  // The kernel replaces a missing or wide bound by the number of keys, which cuts a taller tile.
  const bool bounded = window.left >= 0 || window.right >= 0;
  return cut(band.low) == cut(tile.band.low) && cut(band.high) == cut(tile.band.high) &&
         (offset >= 0 || !bounded);
}

std::optional<Window> window_of(std::span<const Tile> tiles) {
  Window window;
  for (const Tile& tile : tiles) {
    const int64_t offset = tile.keys.size - tile.rows.size;
    if (tile.cut_below()) window.left = offset - tile.band.low;
    if (tile.cut_above()) window.right = tile.band.high - offset;
  }
  const bool all = std::ranges::all_of(tiles, [&](const Tile& tile) { return fits(window, tile); });
  return all ? std::optional(window) : std::nullopt;
}

// What FlashAttention's two directions share. It takes [B, S, N, D], or [T, N, D] when packed.
struct FlashCall {
  FlashCall(const Tile& span, std::span<const Tile> tiles, const at::Tensor& like)
      : packed(tiles.size() > 1), window(*window_of(tiles)) {
    std::vector<int64_t> rows, keys, used;
    for (const Tile& tile : tiles) {
      rows.push_back(tile.rows.begin - span.rows.begin);
      keys.push_back(tile.keys.begin - span.keys.begin);
      used.push_back(tile.keys.size);
      max_rows = std::max(max_rows, tile.rows.size);
      max_keys = std::max(max_keys, tile.keys.size);
    }
    if (!packed) return;
    rows.push_back(span.rows.size);
    keys.push_back(span.keys.size);
    const auto count = static_cast<int64_t>(rows.size());
    rows.insert(rows.end(), keys.begin(), keys.end());
    rows.insert(rows.end(), used.begin(), used.end());
    const at::Tensor table = upload(rows, at::kInt, like);
    row_starts = table.narrow(0, 0, count);
    key_starts = table.narrow(0, count, count);
    keys_used = table.narrow(0, 2 * count, count - 1);
  }

  bool causal() const { return window.left < 0 && window.right == 0; }
  at::Tensor in(const at::Tensor& heads) const {
    return packed ? heads.select(0, 0).transpose(0, 1) : heads.transpose(1, 2);
  }
  at::Tensor out(const at::Tensor& heads) const {
    return (packed ? heads.unsqueeze(0) : heads).transpose(1, 2);
  }

  bool packed;
  Window window;
  int64_t max_rows = 0;
  int64_t max_keys = 0;
  MaybeTensor row_starts, key_starts, keys_used;
};

Output flash_forward(const Operands& x, const FlashCall& call) {
  const auto results = at::_flash_attention_forward(
      call.in(x.query), call.in(x.key), call.in(x.value), call.row_starts, call.key_starts,
      call.max_rows, call.max_keys, /*dropout_p=*/0, call.causal(), /*return_debug_mask=*/false,
      x.scale, call.window.left, call.window.right, call.keys_used);
  return {call.out(std::get<0>(results)),
          std::get<1>(results).reshape(x.query.sizes().slice(0, 3))};
}

Gradients flash_backward(const Operands& x, const FlashCall& call, const Output& output,
                         const at::Tensor& grad) {
  const at::Tensor no_random_state = grad.new_empty({2}, at::kUInt64);
  const auto [query, key, value] = at::_flash_attention_backward(
      call.in(grad), call.in(x.query), call.in(x.key), call.in(x.value), call.in(output.out),
      (call.packed ? output.logsumexp.select(0, 0) : output.logsumexp).contiguous(),
      call.row_starts.value_or(at::Tensor()), call.key_starts.value_or(at::Tensor()), call.max_rows,
      call.max_keys, /*dropout_p=*/0, call.causal(), no_random_state, no_random_state, x.scale,
      call.window.left, call.window.right);
  return {call.out(query), call.out(key), call.out(value)};
}

// The other kernels are full, causal from the top left, or, but for cuDNN, masked.

// The memory-efficient kernel has no grouped queries.
at::Tensor repeated(const at::Tensor& heads, const at::Tensor& query) {
  const int64_t group = query.size(1) / heads.size(1);
  return group == 1 ? heads
                    : heads.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2).contiguous();
}

MaybeTensor expanded_mask(const Operands& x) {
  if (!x.mask) return std::nullopt;
  return x.mask->expand({x.query.size(0), x.query.size(1), -1, -1});
}

at::Tensor summed_over_groups(const at::Tensor& grad, const at::Tensor& heads) {
  return grad.size(1) == heads.size(1) ? grad : grad.unflatten(1, {heads.size(1), -1}).sum(2);
}

at::Tensor laid_out_like(const at::Tensor& tensor, const at::Tensor& like) {
  const at::Tensor copy = at::empty_like(like);
  for (int axis = 0; axis < copy.dim(); ++axis) {
    if (copy.size(axis) > 1 && copy.stride(axis) != tensor.stride(axis)) return copy.copy_(tensor);
  }
  return tensor;
}

Output simple_forward(Kernel kernel, const Operands& x, bool causal) {
  if (kernel == Kernel::kHostFlash) {
    const auto [out, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
        x.query, x.key, x.value, /*dropout_p=*/0, causal, x.mask, x.scale);
    return {out, logsumexp};
  }
  if (kernel == Kernel::kCudnn) {
    const auto results = at::_scaled_dot_product_cudnn_attention(
        x.query, x.key, x.value, std::nullopt, /*compute_log_sumexp=*/true, /*dropout_p=*/0, causal,
        /*return_debug_mask=*/false, x.scale);
    return {std::get<0>(results), std::get<1>(results).reshape(x.query.sizes().slice(0, 3))};
  }
  const auto results = at::_scaled_dot_product_efficient_attention(
      x.query, repeated(x.key, x.query), repeated(x.value, x.query), expanded_mask(x),
      /*compute_log_sumexp=*/true, /*dropout_p=*/0, causal, x.scale);
  return {std::get<0>(results), std::get<1>(results).narrow(2, 0, x.query.size(2))};
}

Gradients simple_backward(Kernel kernel, const Operands& x, bool causal, const Output& output,
                          const at::Tensor& grad) {
  if (kernel == Kernel::kHostFlash) {
    // In 16 bits this kernel rounds its running sums, and on most CPUs takes ten times as long.
    const auto wide = [](const at::Tensor& tensor) { return tensor.to(at::kFloat); };
    const auto [query, key, value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        wide(grad), wide(x.query), wide(x.key), wide(x.value), wide(output.out), output.logsumexp,
        /*dropout_p=*/0, causal, x.mask ? MaybeTensor(wide(*x.mask)) : std::nullopt, x.scale);
    const c10::ScalarType dtype = grad.scalar_type();
    return {query.to(dtype), key.to(dtype), value.to(dtype)};
  }
  const at::Tensor no_seed = grad.new_empty({}, at::kLong);
  if (kernel == Kernel::kCudnn) {
    // Its cache of compiled kernels assumes that these two are laid out as the query is.
    const auto [query, key, value] = at::_scaled_dot_product_cudnn_attention_backward(
        laid_out_like(grad, x.query), x.query, x.key, x.value, laid_out_like(output.out, x.query),
        output.logsumexp.unsqueeze(-1).clone(at::MemoryFormat::Contiguous), no_seed, no_seed, {},
        {}, {}, x.query.size(2), x.key.size(2), /*dropout_p=*/0, causal, x.scale);
    return {query, key, value};
  }
  // It reads the logsumexp in runs of 32 rows, and `out` as a contiguous [B, S, N, D].
  const at::Tensor logsumexp =
      at::constant_pad_nd(output.logsumexp, {0, -x.query.size(2) & 31}, kInfinity);
  const auto [query, key, value, bias] = at::_scaled_dot_product_efficient_attention_backward(
      grad, x.query, repeated(x.key, x.query), repeated(x.value, x.query),
      expanded_mask(x).value_or(at::Tensor()),
      output.out.transpose(1, 2).clone(at::MemoryFormat::Contiguous).transpose(1, 2),
      logsumexp.contiguous(), no_seed, no_seed,
      /*dropout_p=*/0, {true, true, true, false}, causal, x.scale);
  return {query, summed_over_groups(key, x.key), summed_over_groups(value, x.value)};
}

// A causal tile whose first row sees several keys is a full tile beside a square causal one.
std::pair<Operands, Operands> split_at(const Operands& x, int64_t key) {
  const auto part = [&](int64_t begin, int64_t end) {
    return Operands{x.query, x.key.slice(2, begin, end), x.value.slice(2, begin, end), x.scale};
  };
  return {part(0, key), part(key, x.key.size(2))};
}

bool is_split(const Tile& tile) { return tile.cut_above() && tile.band.high > 0; }

Output tile_forward(Kernel kernel, const Operands& x, const Tile& tile) {
  if (x.mask) {
    const Output output = simple_forward(kernel, x, /*causal=*/false);
    const at::Tensor blind = x.mask->amax(3).isneginf();
    return {output.out.masked_fill_(blind.unsqueeze(3), 0),
            output.logsumexp.masked_fill_(blind, -kLargest)};
  }
  if (!is_split(tile)) return simple_forward(kernel, x, tile.cut_above());
  const auto [left, right] = split_at(x, tile.band.high);
  const Output a = simple_forward(kernel, left, /*causal=*/false);
  const Output b = simple_forward(kernel, right, /*causal=*/true);
  const at::Tensor share = b.logsumexp.sub(a.logsumexp).sigmoid_().unsqueeze(-1);
  return {a.out.to(at::kFloat).lerp(b.out.to(at::kFloat), share).to(x.query.scalar_type()),
          a.logsumexp.logaddexp(b.logsumexp)};
}

Gradients tile_backward(Kernel kernel, const Operands& x, const Tile& tile, const Output& output,
                        const at::Tensor& grad) {
  if (x.mask) {
    // Any moderate logsumexp gives a hidden row weights of 0.
    const at::Tensor logsumexp = output.logsumexp.masked_fill(output.logsumexp.eq(-kLargest), 0);
    return simple_backward(kernel, x, /*causal=*/false, {output.out, logsumexp}, grad);
  }
  if (!is_split(tile)) return simple_backward(kernel, x, tile.cut_above(), output, grad);
  const auto [left, right] = split_at(x, tile.band.high);
  const Gradients a = simple_backward(kernel, left, /*causal=*/false, output, grad);
  const Gradients b = simple_backward(kernel, right, /*causal=*/true, output, grad);
  return {a.query.add(b.query), at::cat({a.key, b.key}, 2), at::cat({a.value, b.value}, 2)};
}

// cuDNN is the fastest where scaled_dot_product_attention would pick it.
bool suits_cudnn(const Problem& problem, const Tile& tile) {
  const int64_t size = problem.query.size(3);
  // Without its math fallback, PyTorch's choice throws if nothing fits.
  if (tile.rows.size < kMinCudnnRows || tile.cut_below() || is_split(tile) ||
      size > kMaxCudnnHeadSize || size != head_size_for(problem) || size != problem.value.size(3) ||
      !at::globalContext().userEnabledMathSDP()) {
    return false;
  }
  const int64_t choice = at::_fused_sdp_choice(
      tile.rows_of(problem.query), tile.keys_of(problem.key), tile.keys_of(problem.value),
      std::nullopt, /*dropout_p=*/0, tile.cut_above(), problem.scale, /*enable_gqa=*/true);
  return choice == static_cast<int64_t>(at::SDPBackend::cudnn_attention);
}

// The union of tiles that one launch of FlashAttention can take. Only its forward skips keys.
std::optional<Tile> packed_span(std::span<const Tile> tiles, bool for_backward) {
  Tile span = tiles.front();
  if (tiles.size() == 1 || span.items.size != 1 || !window_of(tiles)) return std::nullopt;
  for (const Tile& tile : tiles.subspan(1)) {
    if (tile.items != span.items || tile.rows.begin != span.rows.end() ||
        (for_backward && tile.keys.begin != span.keys.end())) {
      return std::nullopt;
    }
    span.rows.size = tile.rows.end() - span.rows.begin;
    span.keys.size = tile.keys.end() - span.keys.begin;
  }
  return span;
}

std::optional<Kernel> choose_kernel(const Problem& problem, std::span<const Tile> tiles) {
  const bool masked = problem.hidden.defined();
  const bool causal_at_most = std::ranges::none_of(tiles, &Tile::cut_below);
  if (engine_kind() == EngineKind::kHost) {
    return masked || causal_at_most ? std::optional(Kernel::kHostFlash) : std::nullopt;
  }
  if (head_size_for(problem) > kMaxGpuHeadSize) return std::nullopt;
  if (masked) return Kernel::kEfficient;

  if (problem.query.scalar_type() != at::kFloat) {
    // Nothing says that cuDNN's exponentials bear a sharpened scale.
    if (tiles.size() == 1 && !problem.needs_true_max && suits_cudnn(problem, tiles.front())) {
      return Kernel::kCudnn;
    }
    const auto has_window = [](const Tile& tile) { return window_of({&tile, 1}).has_value(); };
    if (std::ranges::all_of(tiles, has_window)) return Kernel::kFlash;
  }
  return causal_at_most ? std::optional(Kernel::kEfficient) : std::nullopt;
}

}  // namespace

std::optional<Plan> plan(const Problem& problem, std::span<const Tile> tiles, bool for_backward) {
  // The kernels find the maximum before they scale, so the scale must be positive.
  if (tiles.empty() || problem.bias.defined() || problem.dropout ||
      !(static_cast<float>(problem.scale) > 0)) {
    return std::nullopt;
  }
  const std::optional<Kernel> kernel = choose_kernel(problem, tiles);
  if (!kernel) return std::nullopt;
  return Plan{*kernel, kernel == Kernel::kFlash ? packed_span(tiles, for_backward) : std::nullopt};
}

Result forward(Kernel kernel, const Problem& problem, const Tile& span,
               std::span<const Tile> tiles) {
  Operands x = operands_of(problem, span);
  std::optional<FlashCall> flash;
  if (kernel == Kernel::kFlash) flash.emplace(span, tiles, x.query);
  const auto run = [&] { return flash ? flash_forward(x, *flash) : tile_forward(kernel, x, span); };

  const auto [out, logsumexp] = run();
  Statistics statistics;
  if (problem.needs_true_max) {
    x.scale *= kSharpening;
    const at::Tensor sharp = run().logsumexp.div(kSharpening);
    // The logsumexp is the answer in a hidden row, and for scores large enough to overflow.
    const at::Tensor max =
        sharp.where(sharp.le(logsumexp).logical_and_(sharp.isfinite()), logsumexp);
    statistics = {max, logsumexp.sub(max).exp_()};
  } else {
    statistics = {logsumexp, at::ones_like(logsumexp)};
  }
  if (x.mask) statistics.sum.masked_fill_(logsumexp.eq(-kLargest), kLargest);
  return {out.narrow(3, 0, problem.value.size(3)), statistics};
}

Gradients backward(Kernel kernel, const Problem& problem, const Tile& span,
                   std::span<const Tile> tiles, const Output& output, const at::Tensor& grad) {
  const Operands x = operands_of(problem, span);
  const Output saved{prepared(output.out, x.query.size(3)), output.logsumexp};
  const at::Tensor dy = prepared(grad, x.query.size(3));
  const Gradients grads = kernel == Kernel::kFlash
                              ? flash_backward(x, FlashCall(span, tiles, dy), saved, dy)
                              : tile_backward(kernel, x, span, saved, dy);
  return {grads.query.narrow(3, 0, problem.query.size(3)),
          grads.key.narrow(3, 0, problem.key.size(3)),
          grads.value.narrow(3, 0, problem.value.size(3))};
}

}  // namespace anynpu::backend::attention::fused
