#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "runtime/rule_table.h"
#include "runtime/text.h"
#include "torch/device/engine_scope.h"
#include "torch/device/streams.h"
#include "torch/forward/forwarder.h"
#include "torch/forward/names.h"
#include "torch/forward/unboxed.h"
#include "torch/forward/whole_operators.h"

namespace anynpu::backend {
namespace {

using c10::DispatchKey;

// Composite operators that branch on the device, and so must see the engine's tensors.
constexpr auto kDeviceAwareComposites = std::to_array<std::string_view>({
    "aten::convolution",
    "aten::_convolution",
    "aten::convolution_backward",
    "aten::conj_physical_",
    "aten::mode.values",
    "aten::_validate_sparse_coo_tensor_args",
});

// Operators whose CPU kernels only read or rearrange metadata, or call other operators.
constexpr auto kDeviceBlind = std::to_array<std::string_view>({
    "aten::is_set_to",
    "aten::set_.source_Storage",
    "aten::is_same_size",
    "aten::is_pinned",
    "aten::copy_",
    "aten::copy_sparse_to_sparse_",
    "aten::_nnz",
    "aten::sparse_dim",
    "aten::dense_dim",
    "aten::_dimI",
    "aten::_dimV",
    "aten::is_coalesced",
    "aten::_coalesced_",
    "aten::_nested_tensor_size",
    "aten::_nested_tensor_strides",
    "aten::_nested_tensor_storage_offsets",
});

bool listed(const auto& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

bool is_device_aware(const c10::OperatorHandle& op, std::string_view name) {
  // Where ldexp has a gradient of its own, it also has a kernel for integer exponents.
  return listed(kDeviceAwareComposites, name) ||
         (name.starts_with("aten::ldexp") &&
          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd));
}

bool is_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
}

// Runs such a kernel on the npu tensors themselves.
class CpuKernelAsIs final : public c10::OperatorKernel {
 public:
  explicit CpuKernelAsIs(DispatchKey cpu_key) : keys_(cpu_key) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    // Sparse tensors make their parts on the current device.
    c10::OptionalDeviceGuard guard;
    for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
      if (value.isDevice() && value.toDevice().is_privateuseone()) {
        guard.reset_device(npu(index_of(value.toDevice())));
      } else if (value.isTensor() && value.toTensor().is_privateuseone() &&
                 !guard.current_device()) {
        guard.reset_device(value.toTensor().device());
      }
    }
    op.redispatchBoxed(keys_, stack);
  }

 private:
  c10::DispatchKeySet keys_;
};

// Ascend's sort gives contiguous results. PyTorch's follow the strides of the input.
// group_norm leaves npu input in channels_last order, which CUDA's kernel refuses. Its CPU kernel,
// and the medians', read past a tensor with a stride of 0, as zero tensors arrive.
constexpr auto kWantingContiguous = std::to_array<std::string_view>({
    "aten::native_group_norm",
    "aten::median.dim_values",
    "aten::nanmedian.dim_values",
});

void with_contiguous_inputs(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                            StockCall call) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    c10::IValue& value = torch::jit::peek(stack, i, arguments.size());
    if (!arguments[i].is_out() && value.isTensor() && value.toTensor().defined()) {
      value = value.toTensor().contiguous();
    }
  }
  call();
}

// Ascend has the sparse kernels that are the same for CPU and CUDA, and a few of its own. These are
// the others, and those that call them.
constexpr auto kLackingSparseKernels = std::to_array<std::string_view>(
    {"mm", "bmm", "mv", "addmm*", "hspmm", "sspaddmm", "index_select", "_sparse_sparse_matmul",
     "_sparse_sum_backward", "_sparse_softmax*", "_sparse_log_softmax*"});

void refuse_sparse(const c10::OperatorHandle& op, torch::jit::Stack& /*stack*/, StockCall call) {
  refuse(rules::kSparseOperator,
         concat("CAUTION: The operator '", op.operator_name(),
                "' is not currently supported on the NPU backend for sparse tensors"),
         ErrorDomain::kOps, ErrorCode::kNotSupported);
  call();
}

Wrapper wrapper_of(const c10::OperatorHandle& op, DispatchKey npu_key) {
  const std::string& name = op.schema().name();
  if (npu_key == DispatchKey::SparsePrivateUse1 && is_named_in(kLackingSparseKernels, name)) {
    return &refuse_sparse;
  }
  const bool wants_contiguous =
      name == "aten::sort" || listed(kWantingContiguous, c10::toString(op.operator_name()));
  return wants_contiguous ? &with_contiguous_inputs : nullptr;
}

void register_one(torch::Library& aten, const c10::OperatorHandle& op, DispatchKey npu_key) {
  const DispatchKey cpu_key = c10::toRuntimePerBackendFunctionalityKey(
      c10::toFunctionalityKey(npu_key), c10::BackendComponent::CPUBit);
  const bool dense = npu_key == DispatchKey::PrivateUse1;
  const bool on_cpu = op.hasKernelForDispatchKey(cpu_key);
  const bool on_engine = op.hasKernelForDispatchKey(engine_key(npu_key));
  if ((!dense && !on_cpu && !on_engine) || op.hasKernelForDispatchKey(npu_key)) return;

  const c10::FunctionSchema& schema = op.schema();
  const std::string name = c10::toString(op.operator_name());
  // A sparse or nested operator with a device argument builds its result from dense calls.
  if (on_cpu && (is_view(schema) || listed(kDeviceBlind, name) ||
                 (!dense && schema.argumentIndexWithName("device")))) {
    auto kernel =
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CpuKernelAsIs>(cpu_key));
    aten.impl(name.c_str(), torch::dispatch(npu_key, std::move(kernel)));
  } else if (on_engine || (dense && is_device_aware(op, name))) {
    const Wrapper wrapper = wrapper_of(op, npu_key);
    std::optional<torch::CppFunction> kernel = dense ? make_unboxed_forwarder(op) : std::nullopt;
    if (!kernel) kernel = torch::CppFunction::makeFromBoxedKernel(make_forwarder(npu_key, wrapper));
    aten.impl(name.c_str(), torch::dispatch(npu_key, std::move(*kernel)));
  }
}

}  // namespace

// A backend fallback would not do: composite kernels win over it, and take slow paths.
void register_forwarders(torch::Library& aten) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (name.getNamespace() != "aten") continue;
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op) continue;
    for (const DispatchKey key :
         {DispatchKey::PrivateUse1, DispatchKey::SparsePrivateUse1,
          DispatchKey::SparseCsrPrivateUse1, DispatchKey::NestedTensorPrivateUse1}) {
      register_one(aten, *op, key);
    }
  }
  register_whole_operators(aten);
}

}  // namespace anynpu::backend
