#include "torch/forward/saturation.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include <array>
#include <atomic>
#include <new>

#include "ops/cast/saturate.h"
#include "ops/core/kernel.h"
#include "runtime/devices.h"
#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "runtime/text.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/names.h"
#include "torch/forward/results.h"

namespace anynpu::backend {
namespace {

// clang-format off
// Besides those that PyTorch tags as pointwise.
constexpr auto kArithmetic = std::to_array<std::string_view>({
    "mm", "bmm", "add*", "baddbmm*", "dot", "vdot", "*convolution*", "*sum", "cumsum_", "mean",
    "*prod", "cumprod_", "var*", "std*", "*norm", "*_norm_*", "*softmax*", "*loss*", "*_entropy*",
    "*_backward", "*elu", "*elu_", "glu", "softplus", "_foreach_*", "_fused_adam*", "_fused_sgd*",
    "index_add*", "scatter_add*", "*avg_pool*", "_cdist_forward", "_pdist_forward"});

constexpr auto kOnlyChoosing = std::to_array<std::string_view>({
    "*abs", "*abs_", "*neg", "*neg_", "*clamp*", "*maximum*", "*minimum*", "fmax", "fmin", "where",
    "masked_fill*", "nan_to_num*", "copysign*", "*clone", "*copy_", "_foreach_max"});
// clang-format on

uint32_t infinity_of(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf: return 0x7c00;
    case at::kBFloat16: return 0x7f80;
    case at::kFloat: return 0x7f800000;
    default: return 0;
  }
}

uint32_t& overflow_word(int device) {
  using Words = std::array<uint32_t, kMaxDevices>;
  static auto* const words = new (engine().allocate_mapped(device, sizeof(Words))) Words{};
  return words->at(device);
}

}  // namespace

bool saturates() {
  static const bool on =
      applies(rules::kSaturation) &&
      (!settings().chip.has_inf_nan() || environment("INF_NAN_MODE_FORCE_DISABLE") == "1");
  return on;
}

bool can_overflow(const c10::OperatorHandle& op) {
  const std::string_view name = op.schema().name();
  return (op.hasTag(at::Tag::pointwise) || is_named_in(kArithmetic, name)) &&
         !is_named_in(kOnlyChoosing, name);
}

void saturate(const at::Tensor& result) {
  const uint32_t infinity = infinity_of(result.scalar_type());
  if (infinity == 0 || !result.is_privateuseone() || at::isTensorSubclassLike(result) ||
      result.is_nested() || result._is_zerotensor() || result.numel() == 0) {
    return;
  }
  const OwnSteps steps;
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  const at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
  Stream& stream = current_stream(result.device().index());
  ops::launch_kernel(ops::Saturate{.count = dense.numel(),
                                   .data = dense.mutable_data_ptr(),
                                   .is_wide = dense.scalar_type() == at::kFloat,
                                   .infinity = infinity,
                                   .overflowed = &overflow_word(stream.device())},
                     "saturation", stream);
  if (stream.as_host() != nullptr) retain_for_stream(twin_of(dense.storage()), stream);
  if (!dense.is_same(result)) result.copy_(dense);
}

bool has_overflowed(int device) {
  synchronize_visibly(current_stream(device));
  return std::atomic_ref(overflow_word(device)).load() != 0;
}

void clear_overflow(int device) {
  synchronize_visibly(current_stream(device));
  std::atomic_ref(overflow_word(device)).store(0);
}

}  // namespace anynpu::backend
