#include "torch/npu_ops/core/record.h"

#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <utility>

#include "torch/npu_ops/core/binding.h"

namespace anynpu::backend {
namespace {

using c10::DispatchKey;

std::vector<Operator*>& operators() {
  static auto* const all = new std::vector<Operator*>;
  return *all;
}

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

class Runner final : public c10::OperatorKernel {
 public:
  Runner(const Binding& binding, bool traces) : binding_(binding), traces_(traces) {}

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    if (binding_.record.deprecated != nullptr && !traces_ && !warned_.test_and_set()) warn();
    Op::run(binding_, traces_, *stack);
  }

 private:
  void warn() const {
    const std::string_view instead = binding_.record.deprecated;
    TORCH_WARN(binding_.name, " is deprecated and will be removed in future version.",
               instead.empty() ? "" : concat(" Use ", instead, " instead."));
  }

  std::atomic_flag warned_;
  const Binding& binding_;
  bool traces_;
};

// Registrations last as long as their library.
torch::Library& library_of(const std::string& space) {
  static auto* const libraries = new std::map<std::string, torch::Library>;
  return libraries
      ->try_emplace(space, torch::Library::FRAGMENT, space, std::nullopt, __FILE__, __LINE__)
      .first->second;
}

const Binding* define(const Record& record) {
  const auto [first, second, third] = record.schema.pieces;
  c10::FunctionSchema schema = torch::schema(concat(first, second, third).c_str());
  const std::string space(schema.getNamespace().value_or("npu"));
  schema.setNamespaceIfNotSet(space.c_str());
  const c10::OperatorName name = schema.operator_name();
  const bool opaque = record.form == Form::kOpaque;
  std::vector<at::Tag> tags;
  if (opaque && record.writes.empty()) tags.push_back(at::Tag::pt2_compliant_tag);
  torch::Library& library = library_of(space);
  library.def(std::move(schema), std::as_const(tags));

  const auto* binding = new Binding(record, *c10::Dispatcher::singleton().findSchema(name));
  const auto supply = [&](DispatchKey key, torch::CppFunction kernel) {
    library.impl(c10::toString(name).c_str(), torch::dispatch(key, std::move(kernel)));
  };
  const auto run_at = [&](DispatchKey key) {
    auto runner = std::make_unique<Runner>(*binding, key == DispatchKey::Meta);
    supply(key, torch::CppFunction::makeFromBoxedFunctor(std::move(runner)));
  };
  // PyTorch's fallbacks for these pass copies, and lose a write that the schema does not declare.
  for (const auto key : {DispatchKey::Negative, DispatchKey::Conjugate, DispatchKey::ZeroTensor}) {
    if (record.form != Form::kComposite) supply(key, torch::CppFunction::makeFallthrough());
  }
  if (!opaque) {
    run_at(DispatchKey::CompositeImplicitAutograd);
    return binding;
  }
  run_at(DispatchKey::PrivateUse1);
  run_at(DispatchKey::Meta);
  run_at(DispatchKey::CompositeExplicitAutograd);  // To refuse all other tensors by name.
  supply(DispatchKey::Autograd,
         torch::CppFunction::makeFromBoxedKernel(make_autograd_kernel(*binding)));
  return binding;
}

}  // namespace

Binding::Binding(const Record& declared, const c10::OperatorHandle& op)
    : record(declared), handle(op), name(op.schema().name()) {
  name.remove_prefix(name.rfind(':') + 1);
  const auto positions_of = [&](std::string_view names) {
    std::vector<size_t> positions;
    for (const std::string_view one : split(names, ' ')) positions.push_back(position_of(one));
    return positions;
  };
  const auto written = positions_of(record.writes), on_cpu = positions_of(record.on_cpu);
  const auto hints = positions_of(record.hints);
  unsupported = positions_of(record.unsupported);

  for (size_t i = 0; i < schema().arguments().size(); ++i) {
    const auto among = [i](const std::vector<size_t>& some) {
      return std::ranges::find(some, i) != some.end();
    };
    const c10::Argument& argument = schema().arguments()[i];
    if (!among(hints) && !among(unsupported)) parameters.push_back(i);
    if (!holds_tensors(argument.type())) continue;
    slots.push_back(
        {.position = i,
         .name = argument.name(),
         .optional = argument.type()->kind() == c10::TypeKind::OptionalType,
         .written = among(written) || (argument.alias_info() && argument.alias_info()->isWrite()),
         .on_cpu = among(on_cpu)});
    writes |= slots.back().written;
  }
  if (record.body.arguments() != 0 && record.body.arguments() != parameters.size()) {
    fail(ErrorCode::kInternal, name, "'s function must take ", parameters.size(),
         " arguments, and takes ", record.body.arguments());
  }
}

size_t Binding::position_of(std::string_view argument) const {
  const std::optional<int> position = schema().argumentIndexWithName(argument);
  if (!position) fail(ErrorCode::kInternal, name, " has no argument ", argument);
  return *position;
}

Operator::Operator(const Record& record, const char* file) noexcept : record_(record), file_(file) {
  operators().push_back(this);
}

Operator::Operator(const Operator& other, Schema schema, std::string_view examples) noexcept
    : Operator(other.record_, other.file_) {
  record_.schema = schema;
  if (!examples.empty()) record_.examples = examples;
}

std::string_view Operator::family() const {
  const std::string_view file = file_, folder = file.substr(0, file.rfind('/'));
  return folder.substr(folder.rfind('/') + 1);
}

Tensors Operator::operator()(std::initializer_list<c10::IValue> arguments) const {
  torch::jit::Stack stack(arguments);
  const std::vector<c10::Argument>& all = binding_->schema().arguments();
  for (size_t i = stack.size(); i < all.size(); ++i) {
    stack.push_back(all[i].default_value().value_or(c10::IValue()));
  }
  binding_->handle.callBoxed(stack);
  Tensors results(stack.size());
  std::ranges::transform(stack, results.begin(), Arguments::tensor_in);
  return results;
}

torch::jit::Stack Operator::by_name(
    c10::function_ref<c10::IValue(std::string_view)> value_of) const {
  torch::jit::Stack stack;
  for (const c10::Argument& argument : binding_->schema().arguments()) {
    const c10::IValue value = value_of(argument.name());
    stack.push_back(value.isNone() ? argument.default_value().value_or(value) : value);
  }
  binding_->handle.callBoxed(stack);
  return stack;
}

const std::vector<Operator*>& Operator::all() { return operators(); }

void Operator::register_all() {
  for (Operator* one : operators()) one->binding_ = define(one->record_);
}

}  // namespace anynpu::backend
