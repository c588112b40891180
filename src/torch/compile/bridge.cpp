#include "torch/compile/bridge.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <algorithm>
#include <span>

#include "torch/compile/leases.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/values.h"

namespace anynpu::backend {
namespace {

at::Tensor wait_tensor(const at::Tensor& tensor) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("_c10d_functional::wait_tensor", "")
                             .typed<decltype(wait_tensor)>();
  return op.call(tensor);
}

class BridgeKernel final : public c10::OperatorKernel {
 public:
  explicit BridgeKernel(Bridge bridge)
      : bridge_(std::move(bridge)),
        target_(c10::Dispatcher::singleton().findSchemaOrThrow(bridge_.target.c_str(),
                                                               bridge_.overload.c_str())),
        is_collective_(bridge_.target.starts_with("_c10d_functional::")) {}

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = target_.schema();
    Tensors inputs;
    reclaim_arguments(std::span(*stack).last(schema.arguments().size()), inputs);
    target_.callBoxed(stack);

    const std::span<c10::IValue> results = std::span(*stack).last(schema.returns().size());
    for (size_t i = 0; i < results.size(); ++i) {
      const bool is_view = schema.returns()[i].alias_info() != nullptr;
      map_tensors(results[i], [&](at::Tensor result) {
        if (!result.defined() || !result.is_privateuseone()) return result;
        // Inductor reuses a buffer right after its last reader, which a collective would outlast.
        if (is_collective_) wait_tensor(result);
        const auto aliases = [&](const at::Tensor& input) { return input.is_alias_of(result); };
        if (!is_view && std::ranges::any_of(inputs, aliases)) result = result.clone();
        return lend(result);
      });
    }
    // Inductor's kernels follow on this thread, and on the stream that is current now.
    const CompiledScope resumed(bridge_.device);
  }

 private:
  using Tensors = c10::SmallVector<at::Tensor, 8>;

  void reclaim_arguments(std::span<c10::IValue> arguments, Tensors& inputs) const {
    Reclaimer reclaim(bridge_.device);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (std::ranges::find(bridge_.on_cpu, i) != bridge_.on_cpu.end()) continue;
      if (arguments[i].isDevice()) arguments[i] = npu(bridge_.device);
      map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        return tensor.defined() ? inputs.emplace_back(reclaim(tensor)) : tensor;
      });
    }
  }

  Bridge bridge_;
  c10::OperatorHandle target_;
  bool is_collective_;
};

}  // namespace

void register_bridge(Bridge bridge) {
  // Registrations last as long as their library.
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "anynpu_bridge",
                         c10::DispatchKey::CompositeExplicitAutograd, __FILE__, __LINE__);
  const std::string name = bridge.name;
  library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                  std::make_unique<BridgeKernel>(std::move(bridge))));
}

}  // namespace anynpu::backend
