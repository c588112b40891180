#include "torch/npu_ops/defaults.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "torch/npu_ops/torch_call.h"

namespace anynpu::backend {
namespace {

using c10::DispatchKey;

void refuse_other_devices(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const std::string& name = op.schema().name();
  const c10::ArrayRef<c10::IValue> values = torch::jit::last(*stack, arguments.size());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i].visit([&](const c10::IValue& value) {
      if (value.isTensor() && value.toTensor().defined()) {
        npu_device_of(name.substr(name.rfind(':') + 1), arguments[i].name(), value.toTensor());
      }
      return false;
    });
  }
  fail(ErrorCode::kParam, name, " needs tensors on the npu device");
}

}  // namespace

void register_operator_defaults() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const std::vector<c10::OperatorName> names = dispatcher.getAllOpNames();
  for (const char* space : {"npu", "atb", "anynpu"}) {
    // Registrations last as long as their library.
    auto* library =
        new torch::Library(torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__);
    for (const c10::OperatorName& name : names) {
      if (name.getNamespace() != space) continue;
      const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
      if (!op || !op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) continue;

      const auto supply = [&](DispatchKey key, torch::CppFunction kernel) {
        if (op->hasKernelForDispatchKey(key)) return;
        library->impl(c10::toString(name).c_str(), torch::dispatch(key, std::move(kernel)));
      };
      for (const DispatchKey key : {DispatchKey::CPU, DispatchKey::CUDA}) {
        supply(key, torch::CppFunction::makeFromBoxedFunction<&refuse_other_devices>());
      }
      supply(DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
    }
  }
}

}  // namespace anynpu::backend
