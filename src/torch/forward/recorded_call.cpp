#include "torch/forward/recorded_call.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_strided.h>

#include <cstring>
#include <span>

#include "runtime/error.h"
#include "torch/device/compound_tensors.h"
#include "torch/device/engine_scope.h"
#include "torch/device/generator.h"
#include "torch/device/graph_capture.h"
#include "torch/device/streams.h"
#include "torch/forward/index_guard.h"
#include "torch/forward/twins.h"
#include "torch/forward/values.h"

namespace anynpu::backend {
namespace {

using Kind = OperatorTraits::Argument::Kind;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

// A run of the kernel on stand-ins, for the geometry of its results and the checks of its
// arguments.
class Rehearsal {
 public:
  struct Role {
    at::Tensor npu;
    at::Tensor stand_in;
    bool written;
  };

  // The stand-ins are zeros on the CPU, or meta tensors.
  Rehearsal(const c10::OperatorHandle& op, const OperatorTraits& traits, Stack arguments,
            c10::Device device)
      : results_(std::move(arguments)) {
    for (const OperatorTraits::Argument& argument : traits.arguments) {
      c10::IValue& value = results_[argument.position];
      if (argument.kind == Kind::kGenerator) {
        value = device.is_cpu() ? c10::IValue(at::detail::createCPUGenerator()) : c10::IValue();
      } else if (argument.kind == Kind::kDevice) {
        value = device;
      } else {
        map_tensors(value, [&](const at::Tensor& tensor) {
          return tensor.is_privateuseone() ? cast(tensor, argument.written, device) : tensor;
        });
      }
    }
    op.redispatchBoxed(device.is_cpu() ? kCpuKeys : c10::DispatchKeySet(c10::DispatchKey::Meta),
                       &results_);
  }

  const std::vector<Role>& roles() const { return roles_; }
  const Stack& results() const { return results_; }

  // Undefined unless the kernel returned an argument.
  at::Tensor argument_behind(const at::Tensor& result) const {
    for (const Role& role : roles_) {
      if (role.stand_in.is_same(result)) return role.npu;
    }
    return {};
  }

 private:
  at::Tensor cast(const at::Tensor& tensor, bool written, c10::Device device) {
    at::Tensor stand_in =
        at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(device));
    if (device.is_cpu() && stand_in.numel() > 0) {
      std::memset(stand_in.mutable_data_ptr(), 0, stand_in.storage().nbytes());
    }
    if (tensor.requires_grad()) stand_in.set_requires_grad(true);
    roles_.push_back({.npu = tensor, .stand_in = stand_in, .written = written});
    return stand_in;
  }

  std::vector<Role> roles_;
  Stack results_;
};

// Meta kernels disagree with the CPU's on some strides and dtypes, so they only serve operators
// that refuse zeros, such as multinomial.
Rehearsal rehearse(const c10::OperatorHandle& op, const OperatorTraits& traits, Stream& stream,
                   const Stack& arguments) {
  const EngineScope scope(stream);
  const OutOfTurn writing;
  try {
    return {op, traits, arguments, c10::kCPU};
  } catch (const std::exception&) {
    try {
      return {op, traits, arguments, c10::kMeta};
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error says more.
    }
    throw;
  }
}

// What runs at each replay.
struct RecordedCall {
  GuardedKernel kernel;
  Stream* stream;
  Stack arguments;
  std::vector<std::pair<size_t, std::function<at::Generator()>>> generators;
  std::vector<at::Tensor> targets;  // One for each tensor result; undefined for an argument.

  void operator()() const {
    const EngineScope scope(*stream);
    Stack stack = arguments;
    for (const auto& [position, make] : generators) stack[position] = make();
    kernel(*stream, stack);

    size_t next = 0;
    for (const c10::IValue& value : stack) {
      for_each_tensor(value, [&](const at::Tensor& result) {
        const at::Tensor& target = targets.at(next++);
        if (!target.defined()) return;
        TORCH_CHECK(target.sizes() == result.sizes(), "a result had shape ", target.sizes(),
                    " at capture and has ", result.sizes(), " now");
        target.copy_(result);
      });
    }
  }
};

bool has_output_size(const c10::OperatorHandle& op, std::span<const c10::IValue> values) {
  const std::optional<int> position = op.schema().argumentIndexWithName("output_size");
  return position && !values[*position].isNone();
}

}  // namespace

void check_capturable(const c10::OperatorHandle& op, const OperatorTraits& traits,
                      const Stream& stream, const Stack& stack) {
  const auto values = std::span(stack).last(traits.argument_count);
  if (traits.synchronizes && !has_output_size(op, values)) refuse_in_capture(stream, traits.name);
  for (const OperatorTraits::Argument& argument : traits.arguments) {
    const bool of_indices = argument.may_be_on_cpu && argument.kind == Kind::kTensorList;
    for_each_tensor(values[argument.position], [&](const at::Tensor& tensor) {
      if (is_compound(tensor)) {
        refuse_in_capture(stream, concat(traits.name, " on a sparse or nested tensor"));
      } else if (of_indices && tensor.element_size() == 1) {
        refuse_in_capture(stream, concat(traits.name, " with a mask for an index"));
      } else if (of_indices && tensor.is_cpu()) {
        refuse_in_capture(stream, concat(traits.name, " with indices on the CPU"));
      }
    });
  }
}

void record_call(const c10::OperatorHandle& op, const OperatorTraits& traits, Stream& stream,
                 Stack& stack) {
  GraphCapture& graph = *graph_capture_of(stream);
  const int device = stream.device();
  RecordedCall call{.kernel = {op, kCpuKeys, traits.index_rule},
                    .stream = &stream,
                    .arguments = torch::jit::pop(stack, traits.argument_count)};
  const Rehearsal rehearsal = rehearse(op, traits, stream, call.arguments);

  const EngineScope scope(stream);
  for (const auto& [tensor, stand_in, written] : rehearsal.roles()) {
    if (!written || tensor.sizes() == stand_in.sizes()) continue;
    tensor.resize_(stand_in.sizes());
    if (stand_in.is_non_overlapping_and_dense()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides());
    }
  }

  Twins twins(traits.name, device);
  for (const OperatorTraits::Argument& argument : traits.arguments) {
    c10::IValue& value = call.arguments[argument.position];
    if (argument.kind == Kind::kGenerator) {
      call.generators.emplace_back(
          argument.position, graph.draw(npu_generator(value.toOptional<at::Generator>(), device)));
      value = c10::IValue();
    } else if (argument.kind == Kind::kDevice) {
      value = engine_device(device);
    } else {
      map_tensors(value, [&](const at::Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        return tensor.is_privateuseone() ? twins.alias(tensor) : snapshot(tensor);
      });
    }
  }

  for (c10::IValue value : rehearsal.results()) {
    map_tensors(value, [&](const at::Tensor& result) {
      if (!result.defined()) return result;
      at::Tensor tensor = rehearsal.argument_behind(result);
      at::Tensor& target = call.targets.emplace_back();
      if (tensor.defined()) return tensor;
      if (is_compound(result)) refuse_in_capture(stream, traits.name);
      tensor =
          at::empty_strided(result.sizes(), result.strides(), result.options().device(npu(device)));
      target = twins.alias(tensor);
      return tensor;
    });
    stack.push_back(std::move(value));
  }
  graph.record(traits.name, std::move(call));
}

}  // namespace anynpu::backend
