#include "torch/npu_ops/core/op.h"

#include <algorithm>

#include "runtime/findings.h"
#include "runtime/rule_table.h"
#include "runtime/settings.h"
#include "torch/device/formats.h"
#include "torch/device/streams.h"
#include "torch/forward/operator_rules.h"
#include "torch/forward/results.h"
#include "torch/forward/saturation.h"
#include "torch/forward/values.h"
#include "torch/npu_ops/core/binding.h"
#include "torch/npu_ops/core/overlap.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend {
namespace {

using c10::DispatchKey;

constexpr int64_t kMaxAscendRank = 8;
constexpr c10::DispatchKeySet kLazyViews{DispatchKey::Negative, DispatchKey::Conjugate,
                                         DispatchKey::ZeroTensor};

c10::SymInt (*g_source_of_unknowns)(const Tensor&, bool) = nullptr;

[[noreturn]] void refuse_argument(const Binding& binding, ErrorCode code, Message message) {
  throw Error(ErrorDomain::kOps, code, concat(binding.name, ": ", to_text(message)));
}

// Inside a Meta kernel, only its keys tell a fake tensor's device.
bool is_fake_npu(const Tensor& tensor) {
  return !tensor.key_set().has_backend(c10::BackendComponent::CPUBit) &&
         !tensor.key_set().has_backend(c10::BackendComponent::CUDABit);
}

// The call's npu device, or -1 if no tensor names one.
int find_device(const Binding& binding, std::span<const c10::IValue> values) {
  int device = -1;
  binding.for_each_tensor(values, [&](const Binding::Slot& slot, const Tensor& tensor) {
    if (!tensor.defined()) {
      if (slot.optional && !values[slot.position].isList()) return;
      refuse_argument(binding, ErrorCode::kPointer, {slot.name, " must be a tensor, got None"});
    }
    if (tensor.layout() != c10::kStrided || tensor.is_nested()) {
      refuse_argument(binding, ErrorCode::kType, {slot.name, " must be a dense tensor"});
    }
    if (slot.on_cpu) return;
    const c10::Device place = tensor.device();
    if (place.is_meta() && is_fake_npu(tensor)) return;
    if (!place.is_privateuseone()) {
      refuse_argument(binding, ErrorCode::kParam,
                      {slot.name, " must be on the npu device, got a tensor on ",
                       place.is_meta() ? c10::Device(c10::kCPU) : place, ". Move it with .npu()"});
    }
    if (device >= 0 && place.index() != device) {
      refuse_argument(
          binding, ErrorCode::kParam,
          {"Expected all tensors to be on the same device, but found at least two devices, ",
           npu(device), " and ", place, ", which ", slot.name, " is on"});
    }
    device = place.index();
  });
  return device;
}

// Tracers' and subclasses' tensors have no storage to carry a format.
bool has_internal_format(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers{DispatchKey::Python, DispatchKey::Functionalize};
  return tensor.has_storage() && !tensor.key_set().has_any(kWrappers) &&
         is_internal(format_of(tensor));
}

// Replaces each tensor of an argument. A list is the caller's own, so it is copied.
void replace_tensors(c10::IValue& value, c10::function_ref<Tensor(const Tensor&)> replace) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = replace(value.toTensor());
  } else if (value.isList()) {
    c10::List<Tensor> list;
    for (const c10::IValue& one : value.toListRef()) list.push_back(replace(one.toTensor()));
    value = std::move(list);
  }
}

}  // namespace

void Op::run(const Binding& binding, bool traces, torch::jit::Stack& stack) {
  const std::span<c10::IValue> values = binding.arguments_on(stack);
  const int device = find_device(binding, values);
  const Form form = binding.record.form;
  const bool runs = !traces && device >= 0 && form != Form::kLabel;
  Op op(binding, values, runs ? &current_stream(device) : nullptr,
        traces || (form == Form::kOpaque && device < 0));
  std::optional<PyTorchResults> one_kernel;
  if (runs && form == Form::kOpaque) one_kernel.emplace();
  op.prepare();
  binding.record.body(op);
  op.write_back();
  for (const auto& [original, used] : op.written_) {
    if (!used.is_same(original)) original.copy_(used);
    if (!original.is_inference()) original.unsafeGetTensorImpl()->bump_version();
  }

  c10::SmallVector<c10::IValue, 4> results;
  const Output* tensor = op.results_.begin();
  const Size* number = op.numbers_.begin();
  for (const c10::Argument& result : binding.schema().returns()) {
    if (result.type()->kind() == c10::TypeKind::TensorType) {
      results.emplace_back(op.finish(*tensor++, {results.data(), results.size()}));
    } else if (result.type()->kind() == c10::TypeKind::ListType) {
      c10::List<Tensor> list;
      for (const Output& one : op.result_list_) list.push_back(op.finish(one, {}));
      results.emplace_back(std::move(list));
    } else {
      results.emplace_back(op.sym(*number++));
    }
  }
  if (one_kernel && saturates() && !results.empty()) for_each_tensor(results.front(), saturate);
  torch::jit::drop(stack, values.size());
  for (c10::IValue& result : results) stack.push_back(std::move(result));
}

Op::Op(const Binding& binding, std::span<c10::IValue> values, Stream* stream, bool traces)
    : TorchCall(binding.name, stream, traces),
      binding_(binding),
      values_(values),
      arguments_(binding.schema(), values),
      excluded_(binding.record.form == Form::kOpaque
                    ? c10::autograd_dispatch_keyset_with_ADInplaceOrView.add(
                          DispatchKey::AutocastPrivateUse1)
                    : c10::DispatchKeySet(DispatchKey::AutocastPrivateUse1)) {
  for (const c10::Argument& result : binding.schema().returns()) {
    if (result.type()->kind() == c10::TypeKind::TensorType) {
      results_.emplace_back();
    } else {
      numbers_.emplace_back();
    }
  }
}

void Op::prepare() {
  const Record& record = binding_.record;
  check_chip(record.chips);
  for (const size_t position : binding_.unsupported) {
    unsupported(binding_.schema().arguments()[position].name(), arguments_.given_at(position));
  }
  if (record.form == Form::kLabel) return;

  static const bool lacks_bfloat16 = applies(rules::kBFloat16);
  bool has_lazy_view = false;
  const bool needs_base_formats = (record.base_formats & settings().chip.family) != 0;
  binding_.for_each_tensor(values_, [&](const Binding::Slot& slot, const Tensor& tensor) {
    if (!tensor.defined()) return;
    if (lacks_bfloat16) check_operator_rules(name(), dtype_bit(tensor.scalar_type()));
    if (tensor.dim() > kMaxAscendRank) {
      limit(rules::kMaxRank, false, slot.name, " cannot be larger than 8 dimensions, got shape ",
            tensor.sym_sizes());
    }
    if (needs_base_formats) {
      limit(rules::kOperatorFormat, traces() || !has_internal_format(tensor), "Current operator ",
            name(), " do not support internal format, which ", slot.name, " has");
    }
    has_lazy_view |= tensor.key_set().has_any(kLazyViews);
    if (!slot.written) return;
    check(!tensor._is_zerotensor() && !overlaps_itself(tensor), slot.name,
          " is written in place, so it cannot be an expanded view, or overlap itself");
  });
  if (binding_.writes) separate_from_writes();
  if (record.form != Form::kOpaque || !(has_lazy_view || binding_.writes)) return;

  for (const Binding::Slot& slot : binding_.slots) {
    replace_tensors(values_[slot.position], [&](const Tensor& tensor) {
      const bool lazy = !traces() && tensor.key_set().has_any(kLazyViews);
      Tensor used = lazy ? tensor.clone() : tensor;
      if (slot.written) written_.push_back({tensor, used});
      return used;
    });
  }
}

void Op::separate_from_writes() {
  c10::SmallVector<std::pair<std::string_view, Tensor>, 4> written;
  const auto overlapped = [&](const Tensor& tensor) {
    return std::ranges::find_if(written,
                                [&](const auto& one) { return overlap(one.second, tensor); });
  };
  binding_.for_each_tensor(values_, [&](const Binding::Slot& slot, const Tensor& tensor) {
    if (!slot.written || !tensor.defined()) return;
    if (const auto* other = overlapped(tensor); other != written.end()) {
      fail(ErrorCode::kValue, other->first, " and ", slot.name,
           " are both written in place, so they must not overlap");
    }
    written.emplace_back(slot.name, tensor);
  });
  for (const Binding::Slot& slot : binding_.slots) {
    if (slot.written || traces()) continue;
    replace_tensors(values_[slot.position], [&](const Tensor& tensor) {
      return overlapped(tensor) != written.end() ? tensor.clone() : tensor;
    });
  }
}

ops::Strided Op::in_place(const Arg& tensor, int64_t dense_axes) {
  if (traces()) return strided(tensor, dense_axes);
  Arg used = tensor;
  if (!is_dense_within(*tensor, dense_axes)) {
    used.value = tensor->contiguous();
    staged_.push_back({*tensor, *used});
  }
  if (trace::active()) trace_use(name(), stream(), *used, /*writes=*/true, /*indexed=*/true);
  const trace::Unseen not_read_in_full;
  return strided(used, dense_axes);
}

void Op::write_back() {
  for (const auto& [original, used] : staged_) original.copy_(used);
  staged_.clear();
}

// A result is what the plan declared: new, contiguous, and of that dtype and shape.
Tensor Op::finish(const Output& result, std::span<const c10::IValue> earlier) const {
  if (binding_.record.form != Form::kOpaque) return result.value;
  if (!result.value.defined()) {
    if (Tensor output = made(result); output.defined() || !result.present()) return output;
    if (traces() || result.shape.empty()) return allocate(result.dtype, result.shape);
    fail(ErrorCode::kInternal, "a result was declared, and not computed");
  }
  for (const auto& [original, used] : written_) {
    if (result.value.is_same(used)) return original;
  }
  Tensor value = result.value;
  if (to_dtype(value.scalar_type()) != result.dtype) {
    value = value.to(to_scalar_type(result.dtype), false, false, c10::MemoryFormat::Contiguous);
  }
  const auto shares = [&](const Tensor& other) {
    return other.defined() && value.is_alias_of(other);
  };
  bool is_new = value.is_contiguous() && value.storage_offset() == 0;
  binding_.for_each_tensor(values_, [&](const Binding::Slot& /*slot*/, const Tensor& tensor) {
    is_new &= !shares(tensor);
  });
  for (const c10::IValue& other : earlier) is_new &= !shares(Arguments::tensor_in(other));
  if (!is_new) value = value.clone(c10::MemoryFormat::Contiguous);
  return value.sizes() == plain(result.shape) ? value : value.view(plain(result.shape));
}

DType Op::check_dtype_named(std::string_view argument, MaybeInt number, DType fallback,
                            DTypes allowed) const {
  const DType dtype = number ? dtype_named(*number) : fallback;
  if (number && dtype == kUndefined) {
    fail(ErrorCode::kType, argument, " must be a dtype that Ascend has, got number ", *number);
  }
  check_dtype(argument, dtype, allowed);
  return dtype;
}

// It is a SymInt in a trace, and if the caller gave a tensor.
Size Op::size_in(const c10::IValue& value) {
  if (value.isInt()) return value.toInt();
  return value.isNone() ? Size(0) : size_of(value.toSymInt());
}

Sizes Op::sizes_in(const c10::IValue& list) {
  if (list.isNone()) return {};
  std::vector<Size>& sizes = lists_.emplace_back();
  sizes.reserve(list.toListRef().size());
  for (const c10::IValue& one : list.toListRef()) sizes.push_back(size_in(one));
  return sizes;
}

Ints Op::fixed(Sizes latest) {
  if (latest.empty()) return {};
  for (Size& size : lists_.back()) size = int64_t{size};
  return {plain(latest).data(), latest.size()};
}

std::vector<Arg> Op::tensors(std::string_view argument) {
  std::vector<Arg> list;
  if (const c10::IValue& value = arguments_[argument]; !value.isNone()) {
    for (const c10::IValue& one : value.toListRef())
      list.push_back(describe(argument, one.toTensor()));
  }
  return list;
}

Size Op::unknown(const Arg& like, bool is_size) {
  return size_of(g_source_of_unknowns(*like, is_size));
}

void Op::set_source_of_unknowns(c10::SymInt (*source)(const Tensor&, bool)) {
  g_source_of_unknowns = source;
}

const c10::IValue& Op::next_value() { return values_[binding_.parameters[next_parameter_++]]; }

const c10::IValue& Op::next_or_default() {
  const size_t position = binding_.parameters[next_parameter_++];
  if (!values_[position].isNone()) return values_[position];
  const std::optional<c10::IValue>& usual = binding_.schema().arguments()[position].default_value();
  return usual ? *usual : values_[position];
}

Arg Op::take(Tag<In> /*type*/) {
  const size_t position = binding_.parameters[next_parameter_++];
  return describe(binding_.schema().arguments()[position].name(),
                  Arguments::tensor_in(values_[position]));
}

std::vector<Arg> Op::take(Tag<InList> /*type*/) {
  return tensors(binding_.schema().arguments()[binding_.parameters[next_parameter_++]].name());
}

MaybeInt Op::take(Tag<MaybeInt> /*type*/) { return next_value().toOptional<int64_t>(); }

bool Op::take(Tag<bool> /*type*/) {
  const c10::IValue& value = next_or_default();
  return !value.isNone() && value.toBool();
}

MaybeText Op::take(Tag<MaybeText> /*type*/) {
  const c10::IValue& value = next_value();
  return value.isNone() ? MaybeText() : value.toStringView();
}

}  // namespace anynpu::backend
