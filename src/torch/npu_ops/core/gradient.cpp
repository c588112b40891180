#include "torch/npu_ops/core/gradient.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <utility>

#include "runtime/capture.h"
#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "torch/graph/graph.h"
#include "torch/npu_ops/core/binding.h"

namespace anynpu::backend {
namespace {

using torch::autograd::AutogradContext;
using Values = std::span<c10::IValue>;

// Whether autograd follows this tensor, backward or forward.
bool tracked(const Tensor& tensor) {
  return tensor.defined() && ((tensor.requires_grad() && c10::GradMode::is_enabled()) ||
                              tensor._fw_grad(/*level=*/0).defined());
}

bool is_inexact(const Tensor& tensor) {
  return tensor.defined() && (tensor.is_floating_point() || tensor.is_complex());
}

// A Gradient by positions, which count the arguments and then the results.
struct Derivative {
  struct Save {
    size_t position;
    bool shape_only = false;
    char test = 0;  // '?', '!' or none.
    size_t tested = 0;
  };

  explicit Derivative(const Binding& bound)
      : binding(bound), first_result(bound.schema().arguments().size()) {
    const Gradient& gradient = binding.record.gradient;
    if (gradient.formula == nullptr) return;
    for (const auto name : split(gradient.inputs, ' ')) inputs.push_back(position_of(name));
    for (const auto name : split(gradient.results, ' ')) results.push_back(position_of(name));
    for (const std::string_view text : split(gradient.saves, ' ')) {
      const size_t end = text.find_first_of(".?!");
      Save& save = saves.emplace_back(Save{position_of(text.substr(0, end))});
      if (end == std::string_view::npos) continue;
      save.shape_only = text[end] == '.';
      if (!save.shape_only)
        save = {save.position, false, text[end], position_of(text.substr(end + 1))};
    }
  }

  size_t position_of(std::string_view name) const {
    const std::optional<int64_t> result = parse_int(name);
    return result ? first_result + *result : binding.position_of(name);
  }

  static std::optional<size_t> place(const std::vector<size_t>& positions, int64_t position) {
    const auto found = std::ranges::find(positions, static_cast<size_t>(position));
    return found != positions.end() ? std::optional<size_t>(found - positions.begin())
                                    : std::nullopt;
  }

  const Binding& binding;
  size_t first_result;
  std::vector<size_t> inputs;
  std::vector<size_t> results;
  std::vector<Save> saves;
};

// Tensors of a call, each with its position.
struct Placed {
  void add(const Tensor& tensor, size_t position) {
    tensors.push_back(tensor);
    positions.push_back(static_cast<int64_t>(position));
  }

  c10::SmallVector<Tensor, 4> tensors;
  c10::SmallVector<int64_t, 4> positions;
};

// What one call leaves to autograd.
struct History {
  explicit History(const Derivative& of) : derivative(of) {}

  const Derivative& derivative;
  Placed inputs;
  Placed outputs;              // New tensors, which get their history in place, and then `dirty`.
  Tensors dirty;               // The bases of written arguments. They are inputs too.
  bool fills_buffers = false;  // It has no formula, and none of `dirty` had a history.
  c10::SmallVector<c10::IValue, 12> values;  // The arguments, then the results.
};

struct NpuOperator : torch::autograd::Function<NpuOperator> {
  // The node's state is one flat list, since every list costs two allocations: the derivative, the
  // number of inputs, their positions, those of the outputs, the values with None for each tensor,
  // and the sizes of the first input.
  static Tensors forward(AutogradContext* context, at::TensorList inputs, const History* history) {
    const Derivative& derivative = history->derivative;
    const Placed& outputs = history->outputs;
    const auto& values = history->values;
    c10::impl::GenericList state(c10::AnyType::get());
    state.reserve(2 + inputs.size() + outputs.tensors.size() + values.size() + inputs[0].dim());
    state.emplace_back(reinterpret_cast<int64_t>(&derivative));
    state.emplace_back(static_cast<int64_t>(inputs.size()));
    for (const int64_t position : history->inputs.positions) state.emplace_back(position);
    for (const int64_t position : outputs.positions) state.emplace_back(position);
    const size_t first_value = state.size();
    for (const c10::IValue& value : values) {
      const bool kept = !derivative.results.empty() && !value.isTensor() && !value.isTensorList();
      state.emplace_back(kept ? value : c10::IValue());
    }
    for (const c10::SymInt& size : inputs[0].sym_sizes()) state.emplace_back(size);

    Tensors saved(derivative.saves.size());
    for (size_t i = 0; i < saved.size(); ++i) {
      const Derivative::Save& save = derivative.saves[i];
      const Tensor& tensor = Arguments::tensor_in(values[save.position]);
      const Tensor& other = save.test != 0 ? Arguments::tensor_in(values[save.tested]) : tensor;
      if (!tensor.defined() || !other.defined()) continue;
      if (save.shape_only) {
        state.set(first_value + save.position, tensor.sym_sizes());
      } else if (save.test != '!' || other.requires_grad()) {
        saved[i] = tensor;
      }
    }
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(saved));
    context->saved_data.emplace("call", std::move(state));
    if (!history->dirty.empty()) context->mark_dirty(history->dirty);
    if (history->fills_buffers) context->saved_data["buffers"] = true;
    return {outputs.tensors.begin(), outputs.tensors.end()};
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    c10::ArrayRef<c10::IValue> rest = context->saved_data["call"].toListRef();
    const auto take = [&](size_t count) {
      return std::exchange(rest, rest.slice(count)).slice(0, count);
    };
    const auto& derivative = *reinterpret_cast<const Derivative*>(take(1)[0].toInt());
    const Binding& binding = derivative.binding;
    const auto inputs = take(take(1)[0].toInt());
    const auto outputs = take(grads.size());
    const auto kept = take(derivative.first_result + binding.schema().returns().size());
    const std::string_view name = binding.schema().name();

    Tensors input_grads(inputs.size() + 1);  // The last is for the history.
    Tensors covered(derivative.results.size()), zeros;
    for (size_t i = 0; i < grads.size(); ++i) {
      const int64_t position = outputs[i].toInt();
      if (const auto place = Derivative::place(derivative.results, position)) {
        covered[*place] = grads[i];
      } else if (grads[i].defined() && covered.empty()) {
        zeros.push_back(expect_zeros(
            grads[i], concat("the derivative for ", name, " is not implemented"), nullptr));
      } else if (grads[i].defined()) {
        zeros.push_back(expect_zeros(
            grads[i],
            concat(name, ": result ", position - derivative.first_result, " has no gradient"),
            &rules::kResultGradient));
      }
    }
    if (const auto used = std::ranges::find_if(covered, &Tensor::defined); used != covered.end()) {
      std::vector<c10::IValue> values = kept.vec();
      for (size_t i = 0; Tensor& saved : context->get_saved_variables()) {
        const size_t position = derivative.saves[i++].position;
        if (saved.defined()) values[position] = std::move(saved);
      }
      const Tensors found = binding.record.gradient.formula({binding.schema(), values, covered});
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (const auto place = Derivative::place(derivative.inputs, inputs[i].toInt())) {
          input_grads[i] = found.at(*place);
        } else if (context->needs_input_grad(i)) {
          const std::string& argument = binding.schema().arguments()[inputs[i].toInt()].name();
          zeros.push_back(expect_zeros(
              *used, concat("the derivative of ", name, " for ", argument, " is not implemented"),
              nullptr));
        }
      }
    }
    // Each is added to the first gradient, so that a compiler keeps its step.
    for (const Tensor& zero : zeros) {
      c10::SymDimVector shape;
      for (const c10::IValue& size : rest) shape.push_back(size.toSymInt());
      Tensor& first = input_grads[0];
      first = first.defined() ? first.add(zero) : zero.expand_symint(shape);
    }
    return input_grads;
  }
};

Tensor base_of(const Tensor& tensor) { return tensor.is_view() ? Tensor(tensor._base()) : tensor; }

// A cache or an output buffer, whose history is only there to raise.
bool is_buffer(const Tensor& base) {
  const auto* node = dynamic_cast<torch::autograd::CppNode<NpuOperator>*>(base.grad_fn().get());
  return node != nullptr && node->ctx_.saved_data.count("buffers") != 0 &&
         !base.key_set().has_any(c10::python_ks);
}

// A buffer keeps the history of one write. Or else decoding without no_grad() would keep the
// activations of every step.
void forget_earlier_writes(at::TensorList written, Placed& inputs) {
  Tensors buffers;
  for (const Tensor& tensor : written) {
    if (is_buffer(base_of(tensor))) buffers.push_back(base_of(tensor));
  }
  const auto is_one = [&](const Tensor& input) {
    return std::ranges::any_of(buffers, [&](const Tensor& b) { return b.is_same(base_of(input)); });
  };
  if (std::ranges::all_of(inputs.tensors, is_one)) {
    inputs = {};
    return;
  }
  for (const Tensor& buffer : buffers) buffer.detach_();
}

class Recorder final : public c10::OperatorKernel {
 public:
  explicit Recorder(const Binding& binding) : binding_(binding), derivative_(binding) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    History history(derivative_);
    Placed& inputs = history.inputs;
    Placed written;
    const Values arguments = binding_.arguments_on(*stack);
    binding_.for_each_tensor(arguments, [&](const Binding::Slot& slot, const Tensor& one) {
      if (tracked(one)) inputs.add(one, slot.position);
      if (slot.written && one.defined() && !one.is_inference()) written.add(one, slot.position);
    });
    if (!inputs.tensors.empty()) history.values.append(arguments.begin(), arguments.end());
    {
      const at::AutoDispatchBelowADInplaceOrView guard;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    // The kernel may have seen only what a tensor subclass wraps.
    for (const Tensor& tensor : written.tensors) tensor.unsafeGetTensorImpl()->bump_version();
    if (!written.tensors.empty()) forget_earlier_writes(written.tensors, inputs);
    if (inputs.tensors.empty()) return;

    const Values results = std::span(*stack).last(op.schema().returns().size());
    add_results(history, results, written.tensors);
    add_writes(history, written);
    history.fills_buffers = derivative_.results.empty() && !history.dirty.empty() &&
                            std::ranges::none_of(history.dirty, tracked);
    if (history.outputs.tensors.empty()) return;
    history.values.append(results.begin(), results.end());
    NpuOperator::apply(at::TensorList(inputs.tensors), &history);
  }

 private:
  // A leaf cannot take a history, nor can its views.
  static Tensor base_with_history(const Tensor& tensor) {
    Tensor base = base_of(tensor);
    return is_inexact(base) && !(base.requires_grad() && base.is_leaf()) ? base : Tensor();
  }

  void add_results(History& history, Values results, at::TensorList written) const {
    for (size_t position = derivative_.first_result; c10::IValue& result : results) {
      const auto add = [&](const Tensor& tensor) {
        const bool is_placeholder = tensor.defined() && tensor.sym_numel().maybe_as_int() == 0 &&
                                    !derivative_.results.empty() &&
                                    !Derivative::place(derivative_.results, position);
        if (is_inexact(tensor) && !is_placeholder) history.outputs.add(tensor, position);
      };
      if (result.isList()) {
        for (const c10::IValue& one : result.toListRef()) add(one.toTensor());
      } else if (const Tensor& tensor = Arguments::tensor_in(result); tensor.defined()) {
        const auto is_it = [&](const Tensor& argument) { return argument.is_same(tensor); };
        if (std::ranges::none_of(written, is_it) && !tensor.requires_grad()) {
          add(tensor);
        } else if (!base_with_history(tensor).defined() && is_inexact(tensor)) {
          result = tensor.detach();
          add(result.toTensor());
        }
      }
      ++position;
    }
  }

  static void add_writes(History& history, const Placed& written) {
    for (size_t i = 0; i < written.tensors.size(); ++i) {
      const Tensor base = base_with_history(written.tensors[i]);
      const auto is_base = [&](const Tensor& other) { return other.is_same(base); };
      if (!base.defined() || std::ranges::any_of(history.dirty, is_base)) continue;
      if (!base.requires_grad() && !applies(rules::kResultGradient)) continue;
      // Reading a view's history after a write may raise, so its base takes its place.
      for (Tensor& input : history.inputs.tensors) {
        if (input.is_view() && input._base().is_same(base)) input = base;
      }
      if (std::ranges::none_of(history.inputs.tensors, is_base)) {
        history.inputs.add(base, written.positions[i]);
      }
      history.dirty.push_back(base);
      history.outputs.add(base, written.positions[i]);
    }
  }

  const Binding& binding_;
  Derivative derivative_;
};

// It reads the values, since a gradient that nothing uses arrives as zeros: from a compiled
// function, a graphed one, or a checkpoint.
void refuse_unless_zeros(Op& op, In values, std::string_view message, std::string_view rule,
                         Out zero) {
  Op::result(zero, kFloat32, {});
  if (op.traces()) return;
  zero = values->new_zeros({}, at::kFloat);
  const auto* const* found = std::ranges::find(rules::kAll, rule, &Rule::id);
  // An unused result's zeros become NaN where they meet an infinite derivative.
  const Tensor used = rule.empty() ? values->any() : values->abs().gt(0).any();
  const auto look = [any = used, text = std::string(message), found] {
    if (TorchCall("backward", any).read(any).front() == 0) return;
    if (found == rules::kAll.end()) throw Error(ErrorDomain::kOps, ErrorCode::kNotSupported, text);
    refuse(**found, text);
  };
  capture_of(op.stream()) != nullptr ? run_at_replay(op.stream(), op.name(), look) : look();
}

const Operator kExpectZeros({
    .schema = "anynpu::_expect_zeros(Tensor values, str message, str rule) -> Tensor",
    .examples = "half(n, 4) * 0, 'not zero', ''",
    .body = refuse_unless_zeros,
    .sharding = {"replicated"},
});

}  // namespace

Tensor expect_zeros(const Tensor& values, const std::string& message, const Rule* rule) {
  return kExpectZeros({values.detach(), message, rule != nullptr ? rule->id : ""})[0];
}

c10::BoxedKernel make_autograd_kernel(const Binding& binding) {
  return c10::BoxedKernel::makeFromFunctor(std::make_unique<Recorder>(binding));
}

}  // namespace anynpu::backend
