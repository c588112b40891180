// Lets scaled_dot_product_attention reach the engine's fused kernels. Without this it silently
// takes the path whose memory grows with the square of the sequence length.

#include <ATen/SDPBackend.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <torch/library.h>

#include <cmath>

#include "runtime/devices.h"
#include "torch/device/engine_scope.h"
#include "torch/device/streams.h"
#include "torch/forward/operator_rules.h"
#include "torch/maybe_tensor.h"

namespace anynpu::backend {
namespace {

// An engine tensor without bytes. The original may have none either: it can be fake, or wrapped.
at::Tensor stand_in(const at::Tensor& tensor) {
  const c10::Device device =
      tensor.is_privateuseone() ? engine_device(index_of(tensor.device())) : tensor.device();
  at::Tensor copy = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device)),
      c10::DispatchKeySet(c10::computeDispatchKey(std::nullopt, c10::kStrided, device)),
      tensor.dtype());
  copy.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sym_sizes(), tensor.sym_strides());
  if (tensor.requires_grad()) copy.set_requires_grad(true);
  return copy;
}

int64_t choose_kernel(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                      const MaybeTensor& mask, double dropout, bool causal,
                      std::optional<double> scale, bool enable_gqa) {
  if (is_given(mask) && mask->scalar_type() != at::kBool) {
    static const auto* const rules =
        new OperatorRules(c10::Dispatcher::singleton()
                              .findSchemaOrThrow("aten::scaled_dot_product_attention", "")
                              .schema());
    rules->check({query, key, value, *mask});
  }
  if (query.is_nested() || key.is_nested() || value.is_nested()) {
    return static_cast<int64_t>(at::SDPBackend::math);
  }
  const int64_t choice = at::_ops::_fused_sdp_choice::redispatch(
      c10::DispatchKeySet(engine_key(c10::DispatchKey::PrivateUse1)), stand_in(query),
      stand_in(key), stand_in(value),
      is_given(mask) ? std::optional(stand_in(*mask)) : std::nullopt, dropout, causal, scale,
      enable_gqa);

  // To PyTorch, flash attention on any device but CUDA means the CPU's.
  const bool cuda_flash = engine_kind() == EngineKind::kCuda &&
                          choice == static_cast<int64_t>(at::SDPBackend::flash_attention);
  return cuda_flash ? static_cast<int64_t>(at::SDPBackend::overrideable) : choice;
}

// CUDA's flash attention wants heads in multiples of 8. Zeros do not change the scores.
at::Tensor padded(const at::Tensor& heads) {
  const int64_t missing = -heads.size(-1) & 7;
  return missing == 0 ? heads : at::constant_pad_nd(heads, {0, missing});
}

at::Tensor unpadded(const at::Tensor& heads, const at::Tensor& like) {
  return heads.size(-1) == like.size(-1) ? heads : heads.narrow(-1, 0, like.size(-1)).clone();
}

double scale_for(const at::Tensor& query, std::optional<double> scale) {
  return scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
}

auto flash_forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                   const MaybeTensor& bias, double dropout, bool causal, bool return_debug_mask,
                   std::optional<double> scale) {
  TORCH_CHECK(!is_given(bias), "flash attention takes no attn_bias");
  auto results =
      at::_scaled_dot_product_flash_attention(padded(query), padded(key), padded(value), dropout,
                                              causal, return_debug_mask, scale_for(query, scale));
  std::get<0>(results) = unpadded(std::get<0>(results), value);
  return results;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> flash_backward(
    const at::Tensor& grad, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const at::Tensor& /*bias*/, std::array<bool, 4> /*wanted*/, const at::Tensor& out,
    const at::Tensor& logsumexp, const at::Tensor& cum_seq_q, const at::Tensor& cum_seq_k,
    int64_t max_q, int64_t max_k, double dropout, bool causal, const at::Tensor& philox_seed,
    const at::Tensor& philox_offset, std::optional<double> scale) {
  const auto [query_grad, key_grad, value_grad] = at::_scaled_dot_product_flash_attention_backward(
      padded(grad), padded(query), padded(key), padded(value), padded(out), logsumexp, cum_seq_q,
      cum_seq_k, max_q, max_k, dropout, causal, philox_seed, philox_offset,
      scale_for(query, scale));
  return {unpadded(query_grad, query), unpadded(key_grad, key), unpadded(value_grad, value), {}};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_kernel);
  m.impl("_fused_sdp_choice", TORCH_FN(choose_kernel));
  m.impl("_scaled_dot_product_fused_attention_overrideable", TORCH_FN(flash_forward));
  m.impl("_scaled_dot_product_fused_attention_overrideable_backward", TORCH_FN(flash_backward));
}

}  // namespace anynpu::backend
