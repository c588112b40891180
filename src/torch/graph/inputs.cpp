#include "torch/graph/inputs.h"

#include <ATen/EmptyTensor.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>

#include "runtime/devices.h"
#include "runtime/fork.h"
#include "runtime/rule_table.h"
#include "torch/device/engine_scope.h"
#include "torch/device/pinned_allocator.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/twins.h"
#include "torch/forward/values.h"
#include "torch/graph/graph.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend {
namespace {

struct WatchedCall final : at::ObserverContext {
  GraphInputs::Origins origins;
};

// Not for the engine's own kernels, nor for a call that a dispatch mode is about to make again.
Graph* watched_graph() {
  if (!any_stream_captures() || StreamScope::active() != nullptr ||
      c10::impl::TorchDispatchModeTLS::any_modes_set(/*skip_infra_modes=*/true)) {
    return nullptr;
  }
  return graph_of(peek_current_stream(current_device()));
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  Graph* graph = watched_graph();
  if (graph == nullptr || !call.operator_name()) return nullptr;
  const auto op = c10::Dispatcher::singleton().findSchema(*call.operator_name());
  if (!op || op->schema().arguments().size() != call.inputs().size()) return nullptr;
  auto watched = std::make_unique<WatchedCall>();
  watched->origins = graph->inputs().note_call(*op, call.inputs(), graph->in_task_group());
  return watched;
}

void after_operator(const at::RecordFunction& call, at::ObserverContext* context) {
  const auto* watched = dynamic_cast<const WatchedCall*>(context);
  Graph* graph = watched != nullptr ? watched_graph() : nullptr;
  if (graph == nullptr) return;
  for (const c10::IValue& result : call.outputs()) {
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      graph->inputs().note_result(tensor, watched->origins);
    });
  }
}

std::string bytes_in(const at::Tensor& on_cpu) {
  const at::DisableRecordFunctionGuard unwatched;
  const c10::impl::ExcludeDispatchKeyGuard without_modes(c10::python_ks);
  const trace::Unseen not_the_programs;
  const at::Tensor dense = on_cpu.contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

// Both are read without taking a reference, which could need the GIL.
const void* address_in(const c10::weak_intrusive_ptr<c10::StorageImpl>& storage) {
  return storage._unsafe_get_target()->_mutable_data_ptr_no_checks().get();
}

template <class Weak>
const c10::StorageImpl* storage_in(const Weak& tensor) {
  return tensor._unsafe_get_target()->unsafe_storage().unsafeGetStorageImpl();
}

}  // namespace

void GraphInputs::watch_operators(bool on) {
  static auto* const watchers = new Guarded<std::vector<at::CallbackHandle>>;
  const std::scoped_lock lock(watchers->mutex);
  std::vector<at::CallbackHandle>& handles = watchers->value;
  if (!on) {
    if (handles.size() == 1) at::removeCallback(handles.back());
    handles.pop_back();
  } else if (!handles.empty()) {
    handles.push_back(handles.back());
  } else {
    handles.push_back(
        at::addGlobalCallback(at::RecordFunctionCallback(&before_operator, &after_operator)
                                  .needsInputs(true)
                                  .needsOutputs(true)
                                  .scopes({at::RecordScope::FUNCTION})));
  }
}

bool GraphInputs::Source::has_changed() const {
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  return tensor.storage().nbytes() < needed || bytes_in(tensor) != bytes;
}

std::string GraphInputs::Source::describe() const {
  return concat(reader.empty() ? "item()" : reader, " takes its values from ",
                tensor.defined() ? concat("a CPU tensor of shape ", tensor.sizes())
                                 : "random numbers that were drawn on the CPU");
}

GraphInputs::Memory& GraphInputs::memory_of(const at::Tensor& tensor, bool is_older) {
  const c10::Storage& storage = tensor.storage();
  return memories_
      .try_emplace(storage.unsafeGetStorageImpl(),
                   Memory{.storage = storage.getWeakStorageImpl(), .is_older = is_older})
      .first->second;
}

void GraphInputs::note_on_device(const at::Tensor& tensor) {
  const Allocation* allocation = allocation_of(tensor.storage().data_ptr());
  if (!memory_of(tensor, allocation == nullptr || !allocation->captured).is_older) return;
  holders_.try_emplace(tensor.unsafeGetTensorImpl(),
                       Holder{.tensor = decltype(Holder::tensor)(tensor.getIntrusivePtr())});
  if (allocation != nullptr) {
    kept_.try_emplace(allocation->twin.unsafeGetStorageImpl(), allocation->twin);
  }
}

void GraphInputs::note_use(const at::Tensor& on_device, const std::string& op, bool writes) {
  Memory& memory = memory_of(on_device, /*is_older=*/true);
  // A storage over another's bytes, such as a weak reference, may go before they do.
  const Allocation* allocation = allocation_of(on_device.storage().data_ptr());
  const bool owns = allocation != nullptr && allocation->charge.requested > 0;
  if (!memory.is_older || !owns || on_device.numel() == 0) return;
  if (!memory.use.empty() && (memory.is_written || !writes)) return;
  memory.is_written = writes;
  memory.use = concat(op, writes ? " writes" : " reads", " a tensor of shape ", on_device.sizes());
}

void GraphInputs::add_origins(const at::Tensor& on_cpu, bool is_read_at_replay, Origins& origins) {
  const Memory& memory = memory_of(on_cpu, /*is_older=*/true);
  origins.insert(memory.origins.begin(), memory.origins.end());
  // Bytes without an owner may be gone by the next look.
  if (!memory.is_older || is_read_at_replay ||
      on_cpu.storage().data_ptr().get_context() == nullptr) {
    return;
  }
  origins.insert(sources_.size());
  const at::Tensor alias = view_over(on_cpu.storage(), on_cpu);
  sources_.push_back({.tensor = alias, .bytes = bytes_in(alias)});
}

GraphInputs::Origins GraphInputs::note_call(const c10::OperatorHandle& op,
                                            c10::ArrayRef<const c10::IValue> arguments,
                                            bool in_task_group) {
  const std::scoped_lock lock(mutex_);
  const c10::FunctionSchema& schema = op.schema();
  bool on_device = false;
  std::vector<std::pair<const c10::Argument*, at::Tensor>> on_cpu, on_npu;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      on_device |= tensor.is_privateuseone();
      if (!is_plain_memory(tensor) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      if (tensor.is_privateuseone() && !in_task_group) {
        note_on_device(tensor);
        on_npu.emplace_back(&schema.arguments()[i], tensor);
      }
      if (!tensor.is_cpu()) return;
      memory_of(tensor, /*is_older=*/true);
      on_cpu.emplace_back(&schema.arguments()[i], tensor);
    });
  }
  if (!touches_bytes(op, on_device ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU)) {
    return {};
  }

  const std::string& name = schema.name();
  const bool draws = !on_device && op.hasTag(at::Tag::nondeterministic_seeded);
  const bool is_copy = name == "aten::copy_";
  const bool overwrites = draws || is_copy || name == "aten::fill_" || name == "aten::zero_";
  const auto is_written = [](const c10::Argument& argument) {
    return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
  };
  for (const auto& [argument, tensor] : on_npu) note_use(tensor, name, is_written(*argument));
  Origins origins;
  if (draws) {
    origins.insert(sources_.size());
    sources_.emplace_back();
  }
  for (const auto& [argument, tensor] : on_cpu) {
    const bool streamed = on_device && is_copy && is_pinned(tensor.const_data_ptr());
    if (streamed) kept_.try_emplace(tensor.storage().unsafeGetStorageImpl(), tensor.storage());
    if (is_written(*argument) && (overwrites || argument->is_out())) continue;
    add_origins(tensor, streamed || (on_device && in_task_group), origins);
  }
  for (const auto& [argument, tensor] : on_cpu) {
    if (!is_written(*argument)) continue;
    Memory& memory = memory_of(tensor, /*is_older=*/true);
    memory.is_older = false;
    memory.origins.insert(origins.begin(), origins.end());
  }
  for (const size_t origin : origins) {
    if (on_device) sources_[origin].reader = name;
    if (name == "aten::_local_scalar_dense") sources_[origin].read_as_number = true;
  }
  return on_device ? Origins() : origins;
}

void GraphInputs::note_result(const at::Tensor& tensor, const Origins& origins) {
  if (!is_plain_memory(tensor) || !(tensor.is_cpu() || tensor.is_privateuseone())) return;
  const std::scoped_lock lock(mutex_);
  memory_of(tensor, /*is_older=*/false).origins.insert(origins.begin(), origins.end());
}

// A number may only steer Python code, so that it differs later is no proof of a fault.
void GraphInputs::finish() {
  for (const Source& source : sources_) {
    const bool is_random = !source.tensor.defined();
    const bool counts = !source.reader.empty() || (source.read_as_number && !is_random);
    if (!counts || !(is_random || source.has_changed())) continue;
    refuse(rules::kGraphHostState,
           concat("capture: ", source.describe(), is_random ? "" : ", which the capture changes"));
  }
  std::erase_if(sources_, [](const Source& source) {
    return source.reader.empty() || !source.tensor.defined() || source.has_changed();
  });
  std::erase_if(memories_, [](const auto& entry) {
    const Memory& memory = entry.second;
    return memory.use.empty() &&
           (memory.storage.expired() || entry.first->device_type() == c10::kCPU);
  });
  std::erase_if(holders_, [](const auto& entry) { return entry.second.tensor.expired(); });
  for (auto& [key, memory] : memories_) memory.address = address_in(memory.storage);
  for (auto& [key, holder] : holders_) holder.storage = storage_in(holder.tensor);
}

void GraphInputs::check() const {
  for (const Source& source : sources_) {
    if (!source.has_changed()) continue;
    refuse(rules::kGraphStaleInput,
           concat("replay: ", source.describe(), ", which has changed since the capture"));
  }
  for (const auto& [tensor, holder] : holders_) {
    if (storage_in(holder.tensor) == holder.storage || holder.tensor.expired()) continue;
    refuse(rules::kGraphStaleInput,
           concat("replay: a tensor that the graph uses, now of shape ", tensor->sizes(),
                  ", has been given other memory since the capture"));
  }
  for (const auto& [storage, memory] : memories_) {
    if (memory.storage.expired()) {
      if (memory.use.empty()) continue;
      refuse(rules::kGraphFreedMemory, concat("replay: ", memory.use, ", which has been freed"));
      continue;
    }
    const void* address = address_in(memory.storage);
    // Memory of the graph's own pool may be given back to it.
    if (address == memory.address || (address == nullptr && !memory.is_older)) continue;
    refuse(rules::kGraphStaleInput,
           concat("replay: a storage that the graph uses, now of ", storage->nbytes(),
                  " bytes, has been resized or moved since the capture"));
  }
}

}  // namespace anynpu::backend
