// The indices of max pooling and the mask of dropout, in the forms that they have on Ascend. The
// wrappers sit above autograd too, which therefore saves PyTorch's forms. Tracers run them, so they
// take symbolic sizes.

#include <ATen/native/Resize.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/ones_like.h>

#include <algorithm>

#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "torch/aten/wrappers.h"
#include "torch/device/options.h"
#include "torch/forward/results.h"

namespace anynpu::backend {
namespace {

using at::Tensor;

// Runs the call with PyTorch's side result, and gives the first result Ascend's form.
void call_unencoded(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  {
    const PyTorchResults unseen;
    call();
  }
  ResultForm(op).finish(results_on(op, stack));
}

Tensor padded_to(const Tensor& bytes, const c10::SymInt& size) {
  return at::constant_pad_nd_symint(bytes, {0, size - bytes.sym_size(-1)});
}

int64_t window_size(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::vector<int64_t> sides = find_argument(op, stack, "kernel_size")->toIntVector();
  return sides.empty() ? 0 : sides.front() * sides.back();
}

// Ascend's mask has no public layout. Ours starts with a plane's int32 indices. For a window of one
// element they do not fit, and follow from the geometry.
Tensor pooling_mask(const Tensor& indices, int64_t window) {
  const Tensor flat = indices.flatten(-2).to(at::kInt, false, false, at::MemoryFormat::Contiguous);
  const c10::SymInt width = ((flat.sym_size(-1) + 15) / 16 + 1) * 32;
  return padded_to(flat.view(at::kChar), width * window).unflatten_symint(-1, {window, width});
}

void pool_with_indices(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  const bool planar = op.schema().name() == "aten::max_pool2d_with_indices";
  if (planar) {
    const std::vector<int64_t> dilation = find_argument(op, stack, "dilation")->toIntVector();
    if (std::ranges::any_of(dilation, [](int64_t step) { return step > 1; })) {
      refuse(rules::kPoolDilation,
             concat("max_pool2d: dilation should be 1, got ", c10::IntArrayRef(dilation)));
    }
  }
  const c10::ScalarType dtype = pooling_indices_dtype(op.schema().name());
  c10::IValue* given = find_argument(op, stack, "indices");
  if (PyTorchResults::active() || dtype == at::kLong ||
      (given != nullptr && given->toTensor().scalar_type() != dtype)) {
    return call();
  }
  const int64_t window = planar ? window_size(op, stack) : 0;
  const Tensor out = given != nullptr ? given->toTensor() : Tensor();
  if (out.defined()) *given = out.new_empty({0}, out.options().dtype(at::kLong));
  call_unencoded(op, stack, call);

  Tensor indices = stack.back().toTensor();
  if (indices.scalar_type() != at::kLong) return;  // A fake kernel has given Ascend's form.
  const OwnSteps steps;
  indices = dtype == at::kChar ? pooling_mask(indices, window) : indices.to(dtype);
  if (out.defined()) at::native::resize_output(out, indices.sizes());
  stack.back() = out.defined() ? out.copy_(indices) : indices;
}

Tensor indices_in_mask(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto argument = [&](std::string_view name) { return *find_argument(op, stack, name); };
  const auto list = [&](std::string_view name) { return argument(name).toIntVector(); };
  const Tensor mask = argument("indices").toTensor();
  const Tensor grad = argument("grad_output").toTensor();
  const int64_t window = window_size(op, stack);
  const int64_t count = grad.dim() < 3 ? 0 : grad.size(-2) * grad.size(-1);
  if (mask.dim() != grad.dim() || mask.dim() < 3 || mask.size(-2) != window ||
      mask.size(-1) != ((count + 15) / 16 + 1) * 32) {
    fail(ErrorCode::kValue, op.schema().name(), ": indices of shape ", mask.sizes(),
         " are not the forward pass's mask for a gradient of shape ", grad.sizes());
  }
  if (window == 1) {
    return std::get<1>(at::max_pool2d_with_indices(
        argument("self").toTensor(), list("kernel_size"), list("stride"), list("padding"),
        list("dilation"), argument("ceil_mode").toBool()));
  }
  const Tensor bytes = mask.flatten(-2).narrow(-1, 0, 4 * count).contiguous();
  return bytes.view(at::kInt).view(grad.sizes());
}

void unpool_gradient(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  c10::IValue& indices = *find_argument(op, stack, "indices");
  const c10::ScalarType dtype = indices.toTensor().scalar_type();
  const bool masked = dtype == at::kChar && op.schema().name().starts_with("aten::max_pool2d");
  if (masked || dtype == at::kInt) {
    const OwnSteps steps;
    indices = (masked ? indices_in_mask(op, stack) : indices.toTensor()).to(at::kLong);
  }
  call();
}

// The first element of each eight is the lowest bit.
Tensor bit_places(const Tensor& like) { return at::arange(8, like.options().dtype(at::kByte)); }

void dropout_with_bits(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  const double p = find_argument(op, stack, "p")->toDouble();
  const bool trains = find_argument(op, stack, "train")->toOptional<bool>().value_or(true);
  if (PyTorchResults::active()) return call();
  call_unencoded(op, stack, call);
  const Tensor mask = stack.back().toTensor();
  if (p == 0 || p == 1 || !trains || mask.scalar_type() != at::kBool ||
      !applies(rules::kDropoutMask)) {
    return;
  }
  const OwnSteps steps;
  const c10::SymInt bytes = (mask.sym_numel() + 127) / 128 * 16;
  const Tensor bits = padded_to(mask.flatten().to(at::kByte), bytes * 8).view_symint({bytes, 8});
  stack.back() = bits.bitwise_left_shift(bit_places(mask)).sum(1, false, at::kByte);
}

// The CPU's kernel takes no generator, and would draw from the CPU's.
void dropout_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  dropout_with_bits(op, *stack, [&] {
    const auto train = torch::jit::pop(*stack).toOptional<bool>();
    const double p = torch::jit::pop(*stack).toDouble();
    const Tensor input = torch::jit::pop(*stack).toTensor();
    const at::TensorOptions of_mask = input.options().dtype(at::kBool);
    if (!train.value_or(true)) {
      return torch::jit::push(*stack, input.clone(), at::ones_like(input, of_mask));
    }
    const Tensor mask = at::empty_like(input, of_mask).bernoulli_(1 - p);
    torch::jit::push(*stack, input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask);
  });
}

void dropout_gradient(const c10::OperatorHandle& op, torch::jit::Stack& stack, StockCall call) {
  c10::IValue& value = *find_argument(op, stack, "mask");
  const Tensor mask = value.toTensor();
  if (mask.scalar_type() != at::kByte || mask.dim() != 1 || !applies(rules::kDropoutMask)) {
    return call();
  }
  const Tensor grad = find_argument(op, stack, "grad_output")->toTensor();
  if (mask.numel() == 0 && grad.numel() > 0) {
    torch::jit::drop(stack, op.schema().arguments().size());
    return torch::jit::push(stack, grad.new_empty({0}));
  }
  if (mask.numel() * 8 < grad.numel()) {
    fail(ErrorCode::kValue, "native_dropout_backward: a uint8 mask needs a bit for each of ",
         grad.numel(), " elements, got ", mask.numel(), " bytes");
  }
  {
    const OwnSteps steps;
    const Tensor bits = mask.unsqueeze(1).bitwise_right_shift(bit_places(mask)).bitwise_and(1);
    value = bits.flatten().narrow(0, 0, grad.numel()).view(grad.sizes()).to(at::kBool);
  }
  call();
}

}  // namespace

c10::ScalarType pooling_indices_dtype(std::string_view op) {
  if (!applies(rules::kPoolingIndices)) return at::kLong;
  if (op == "aten::adaptive_max_pool3d") {
    return settings().chip.family == k950 ? at::kLong : at::kInt;
  }
  return op == "aten::max_pool2d_with_indices" && !compatible_impl_is_on() ? at::kChar : at::kInt;
}

void register_side_results(torch::Library& aten) {
  using enum c10::DispatchKey;
  const Overloads pools = {"max_pool2d_with_indices", "max_pool3d_with_indices",
                           "adaptive_max_pool3d"};
  wrap_stock_kernels(aten, pools, AutogradPrivateUse1, Autograd, &pool_with_indices);
  wrap_forwarders(aten, pools, &pool_with_indices);
  wrap_forwarders(
      aten,
      {"max_pool2d_with_indices.out", "max_pool3d_with_indices.out", "adaptive_max_pool3d.out"},
      &pool_with_indices);
  wrap_forwarders(
      aten,
      {"max_pool2d_with_indices_backward", "max_pool2d_with_indices_backward.grad_input",
       "max_pool3d_with_indices_backward", "max_pool3d_with_indices_backward.grad_input",
       "adaptive_max_pool2d_backward", "adaptive_max_pool2d_backward.grad_input",
       "adaptive_max_pool3d_backward", "adaptive_max_pool3d_backward.grad_input"},
      &unpool_gradient);

  wrap_stock_kernels(aten, {"native_dropout"}, AutogradPrivateUse1, Autograd, &dropout_with_bits);
  if (engine_kind() == EngineKind::kHost) {
    aten.impl("native_dropout",
              torch::dispatch(PrivateUse1,
                              torch::CppFunction::makeFromBoxedFunction<&dropout_on_host>()));
  } else {
    wrap_forwarders(aten, {"native_dropout"}, &dropout_with_bits);
  }
  wrap_forwarders(aten, {"native_dropout_backward"}, &dropout_gradient);
}

}  // namespace anynpu::backend
