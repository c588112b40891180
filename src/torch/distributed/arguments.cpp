#include "torch/distributed/arguments.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/MathBitsFallback.h>
#include <torch/library.h>

#include <algorithm>

#include "runtime/error.h"
#include "runtime/rule_table.h"
#include "torch/device/formats.h"
#include "torch/forward/twins.h"
#include "torch/trace/accesses.h"

namespace anynpu::hccl {
namespace {

template <c10::DispatchKey kKey>
class LazyViews final : at::native::MathOpFallback {
 public:
  static void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
    if (keys.has(c10::DispatchKey::PrivateUse1)) {
      op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
    } else {
      LazyViews().fallback_impl(op, keys, stack);
    }
  }

  static void register_for(const std::string& space) {
    auto* const library = new torch::Library(torch::Library::IMPL, space, kKey, __FILE__, __LINE__);
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      if (name.getNamespace() != space) continue;
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&call>());
    }
  }

 private:
  LazyViews() : MathOpFallback(kKey, c10::toString(kKey)) {}
  bool is_bit_set(const at::Tensor& tensor) override { return tensor.key_set().has(kKey); }
};

}  // namespace

int check_tensors(std::string_view op, const Tensors& inputs, const Tensors& outputs) {
  std::optional<c10::Device> device;
  for (const Tensors* side : {&inputs, &outputs}) {
    for (const at::Tensor& tensor : *side) {
      if (!tensor.is_privateuseone() || tensor.layout() != c10::kStrided || tensor.is_nested()) {
        throw Error(ErrorDomain::kDist, ErrorCode::kType,
                    concat(op, ": tensors must be dense and on the npu device, got a ",
                           tensor.layout(), " tensor on ", tensor.device()));
      }
      if (device && *device != tensor.device()) {
        throw Error(
            ErrorDomain::kDist, ErrorCode::kParam,
            concat("Corresponding input/output tensors to ", op,
                   " must all reside on the same device, got ", *device, " and ", tensor.device()));
      }
      device = tensor.device();
      backend::check_readable(op, tensor);
      if (tensor.storage_offset() != 0 && backend::is_internal(backend::format_of(tensor))) {
        refuse(rules::kHcclFormatOffset,
               concat(op, ": For a tensor of internal format, it's storage_offset must be 0, got ",
                      tensor.storage_offset()),
               ErrorDomain::kDist);
      }
    }
  }
  if (!device) throw Error(ErrorDomain::kDist, ErrorCode::kParam, concat(op, ": got no tensors"));
  return device->index();
}

void separate(std::string_view op, Tensors& inputs, const Tensors& outputs,
              c10::function_ref<bool(size_t)> in_place) {
  const auto reject = [&](const auto&... what) {
    throw Error(
        ErrorDomain::kDist, ErrorCode::kParam,
        concat(op, ": each element that is written needs memory of its own, but ", what...));
  };
  std::vector<ByteRanges> written;
  for (const at::Tensor& output : outputs) {
    if (output.numel() == 0) continue;
    if (output._is_zerotensor()) reject("an output is a zero tensor, which has none");
    if (at::has_internal_overlap(output) == at::MemOverlap::Yes) {
      reject("an output of shape ", output.sizes(), " has strides ", output.strides());
    }
    written.push_back(backend::bytes_of(output));
  }
  std::ranges::sort(written, {}, &ByteRanges::begin);
  for (auto one = written.begin(); one != written.end(); ++one) {
    for (auto next = one + 1; next != written.end() && next->begin() < one->end(); ++next) {
      if (one->overlaps(*next)) reject("two outputs overlap");
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]._is_zerotensor()) inputs[i] = inputs[i].detach().clone();
    if (inputs[i].numel() == 0 || in_place(i)) continue;
    const ByteRanges read = backend::bytes_of(inputs[i]);
    if (std::ranges::any_of(written, [&](const ByteRanges& one) { return one.overlaps(read); })) {
      inputs[i] = inputs[i].detach().clone();
    }
  }
}

void let_lazy_views_through() {
  [[maybe_unused]] static const bool once = [] {
    for (const char* space : {"c10d", "_c10d_functional"}) {
      LazyViews<c10::DispatchKey::Conjugate>::register_for(space);
      LazyViews<c10::DispatchKey::Negative>::register_for(space);
    }
    LazyViews<c10::DispatchKey::ZeroTensor>::register_for("c10d");
    return true;
  }();
}

}  // namespace anynpu::hccl
