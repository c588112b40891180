#include "torch/forward/operator_traits.h"

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "torch/forward/index_guard.h"
#include "torch/trace/schemas.h"

namespace anynpu::backend {
namespace {

using Kind = OperatorTraits::Argument::Kind;
using Queueing = OperatorTraits::Queueing;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto* optional = type->castRaw<c10::OptionalType>();
  return optional != nullptr ? optional->getElementType() : type;
}

std::optional<Kind> kind_of(const c10::Argument& argument) {
  const c10::TypePtr type = without_optional(argument.type());
  if (const auto* list = type->castRaw<c10::ListType>()) {
    const bool of_tensors =
        without_optional(list->getElementType())->kind() == c10::TypeKind::TensorType;
    return of_tensors ? std::optional(Kind::kTensorList) : std::nullopt;
  }
  switch (type->kind()) {
    case c10::TypeKind::TensorType: return Kind::kTensor;
    case c10::TypeKind::GeneratorType: return Kind::kGenerator;
    case c10::TypeKind::DeviceObjType: return Kind::kDevice;
    default: return std::nullopt;
  }
}

// The arguments that CUDA's kernels, too, take from the CPU.
bool may_be_on_cpu(std::string_view op, const c10::Argument& argument) {
  if (*argument.type() == *c10::ListType::ofOptionalTensors()) return true;  // Indices.
  const std::string& name = argument.name();
  if (op.find("ctc_loss") != std::string_view::npos) {
    return is_one_of(name, {"targets", "input_lengths", "target_lengths"});
  }
  if (op.starts_with("aten::_nested_")) {
    return is_one_of(name,
                     {"nested_size", "nested_strides", "offsets", "cpu_nested_shape_example"});
  }
  return is_one_of(name, {"lr", "scalars", "philox_seed", "philox_offset"});
}

Queueing queueing_of(const c10::OperatorHandle& op, std::string_view name) {
  if (is_one_of(name, {"aten::fill_", "aten::zero_"})) return Queueing::kAlways;
  // These resize their output as they go, which queued work must not.
  if (is_one_of(name, {"aten::mse_loss", "aten::smooth_l1_loss"})) return Queueing::kNever;
  if (std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out)) {
    return Queueing::kIfPresized;
  }
  return is_structured(op) ? Queueing::kThroughOut : Queueing::kNever;
}

}  // namespace

bool is_structured(const c10::OperatorHandle& op) {
  // These have the same kind of composite kernel as structured operators, but no meta function.
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) &&
         !is_one_of(op.schema().name(),
                    {"aten::narrow_copy", "aten::pixel_shuffle", "aten::pixel_unshuffle"});
}

OperatorTraits::OperatorTraits(const c10::OperatorHandle& op, c10::DispatchKey npu_key)
    : name(op.schema().name()),
      family(name.ends_with('_') ? name.substr(0, name.size() - 1) : name),
      argument_count(op.schema().arguments().size()),
      return_count(op.schema().returns().size()),
      // Only a mask makes `index` depend on data, and then it calls nonzero.
      synchronizes(
          (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) &&
          name != "aten::index"),
      draws_without_generator(op.hasTag(at::Tag::nondeterministic_seeded)),
      reads_requires_grad(!is_structured(op) && !op.hasTag(at::Tag::pointwise) &&
                          !name.starts_with("aten::_foreach_")),
      rules(op.schema()) {
  for (size_t position = 0; position < argument_count; ++position) {
    const c10::Argument& argument = op.schema().arguments()[position];
    const std::optional<Kind> kind = kind_of(argument);
    if (!kind) continue;
    if (kind == Kind::kGenerator) draws_without_generator = false;
    arguments.push_back({.position = position,
                         .kind = *kind,
                         .written = writes_argument(op.schema(), position),
                         .may_be_on_cpu = may_be_on_cpu(name, argument),
                         .indexed = indexes_argument(op.schema(), position)});
  }
  if (npu_key != c10::DispatchKey::PrivateUse1) return;
  queueing = queueing_of(op, name);
  index_rule = index_rule_of(family);
  results = ResultForm(op);
  gap = OperatorGap(name);
}

}  // namespace anynpu::backend
