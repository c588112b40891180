#include "torch/forward/unboxed.h"

#include <c10/util/CallOnce.h>

#include <functional>
#include <string>
#include <type_traits>

#include "runtime/capture.h"
#include "runtime/host/host_stream.h"
#include "runtime/settings.h"
#include "runtime/trace.h"
#include "torch/device/allocator.h"
#include "torch/device/engine_scope.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/aliases.h"
#include "torch/forward/dimension_names.h"
#include "torch/forward/forwarder.h"
#include "torch/forward/nz_vectors.h"
#include "torch/forward/operator_traits.h"
#include "torch/forward/twins.h"
#include "torch/measure/timeline.h"

namespace anynpu::backend {
namespace {

// Finds out whether a call is ordinary: its tensors are sound, plain and on one device, or scalars.
struct Survey {
  int device = -1;
  DTypeSet dtypes = 0;
  bool contiguous = true;

  static bool admits(const c10::Scalar& /*scalar*/) { return true; }
  bool admits(const at::Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (!impl.is_privateuseone()) return impl.is_cpu() && impl.dim() == 0;
    if (!impl.has_storage() || impl.key_set().has_any(kLazyKeys) || has_names(tensor)) return false;
    const c10::DataPtr& data = impl.unsafe_storage().data_ptr();
    const Allocation* allocation = allocation_of(data);
    if (allocation == nullptr || !is_readable(impl) || is_nz_vector(tensor, *allocation))
      return false;
    if (device < 0) device = data.device().index();
    dtypes |= dtype_bit(tensor.scalar_type());
    contiguous &= impl.is_contiguous();
    return device == data.device().index();
  }
};

// An argument as the engine's kernel gets it, until the end of the full expression.
Lent lend(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return Lent(tensor);
  return {allocation_of(tensor.storage().data_ptr())->twin, tensor};
}
std::reference_wrapper<const c10::Scalar> lend(const c10::Scalar& scalar) { return scalar; }

// What does not depend on the signature.
class Route {
 public:
  explicit Route(const c10::OperatorHandle& op) : op_(op) {}

  const c10::BoxedKernel& boxed() const { return boxed_; }
  c10::DispatchKeySet engine_keys() const { return engine_keys_; }

  // Whether only the boxed kernel would write the result by rows.
  template <class... Operands>
  bool permutes(const Operands&... operands) const {
    if (!results_.elementwise || PyTorchResults::active()) return false;
    OperandOrder order;
    (order.see(operands), ...);
    return order.permutes();
  }
  bool wants_contiguous() const { return results_.contiguous && !PyTorchResults::active(); }

  // The stream, if the call may run on it unobserved.
  Stream* plain_stream(const Survey& survey) {
    if (survey.device < 0 || trace::observed() || any_stream_captures()) return nullptr;
    c10::call_once(once_, [&] {
      ruled_dtypes_ =
          OperatorRules(op_.schema()).ruled_dtypes() | OperatorGap(op_.schema().name()).dtypes();
      results_ = ResultForm(op_);
      if (results_.saturated) ruled_dtypes_ = ~DTypeSet{0};
    });
    if ((survey.dtypes & ruled_dtypes_) != 0) return nullptr;
    Stream& stream = current_stream(survey.device);
    return settings().launch_blocking ? nullptr : &stream;
  }

 private:
  c10::OperatorHandle op_;
  c10::BoxedKernel boxed_ = make_forwarder(c10::DispatchKey::PrivateUse1);
  c10::DispatchKeySet engine_keys_{engine_key(c10::DispatchKey::PrivateUse1)};
  c10::once_flag once_;
  DTypeSet ruled_dtypes_ = 0;
  ResultForm results_;
};

// A structured operator returns a new tensor, or its first argument with the shape that it had.
template <class Result, class Self, class... Rest>
torch::CppFunction unboxed(const c10::OperatorHandle& handle) {
  using Signature = Result(Self, Rest...);
  constexpr bool kInPlace = std::is_reference_v<Result>;
  return torch::CppFunction([route = std::make_shared<Route>(handle),
                             op = handle.typed<Signature>()](Self self, Rest... rest) -> Result {
    Survey survey;
    const bool ordinary =
        !(kInPlace && self.is_cpu()) && survey.admits(self) && (survey.admits(rest) && ...);
    Stream* stream = ordinary ? route->plain_stream(survey) : nullptr;
    const auto boxed = [&]() -> Result {
      return c10::impl::BoxedKernelWrapper<Signature>::call(route->boxed(), op, {}, self, rest...);
    };
    if (stream == nullptr) return boxed();
    if (!kInPlace && !survey.contiguous && route->permutes(self, rest...)) return boxed();
    const Turn turn(*stream);
    if (!turn) return boxed();
    const SpanScope span(*stream);
    const EngineScope scope(*stream);
    try {
      if constexpr (kInPlace) {
        op.redispatch(route->engine_keys(), lend(self), lend(rest)...);
        return self;
      } else {
        at::Tensor result = op.redispatch(route->engine_keys(), lend(self), lend(rest)...);
        if (!result.is_contiguous() && route->wants_contiguous()) result = result.contiguous();
        if (!is_fresh(result)) return Twins(op.schema().name(), survey.device).adopt(result);
        relabel(result, survey.device);
        return result;
      }
    } catch (const c10::OutOfMemoryError& error) {
      rethrow_out_of_memory(error, survey.device);
    }
  });
}

// A letter for each argument: a Tensor, a Written tensor, a Scalar, or '?' for anything else.
std::string signature_of(const c10::FunctionSchema& schema) {
  std::string letters;
  for (const c10::Argument& argument : schema.arguments()) {
    switch (argument.type()->kind()) {
      case c10::TypeKind::TensorType: letters += argument.alias_info() ? 'W' : 'T'; break;
      case c10::TypeKind::NumberType: letters += 'S'; break;
      default: letters += '?';
    }
  }
  return letters;
}

}  // namespace

std::optional<torch::CppFunction> make_unboxed_forwarder(const c10::OperatorHandle& op) {
  if (!is_structured(op) || op.schema().returns().size() != 1) return std::nullopt;
  using R = at::Tensor;
  using T = const at::Tensor&;
  using W = at::Tensor&;
  using S = const c10::Scalar&;
  const std::string signature = signature_of(op.schema());
  if (signature == "T") return unboxed<R, T>(op);
  if (signature == "TS") return unboxed<R, T, S>(op);
  if (signature == "TT") return unboxed<R, T, T>(op);
  if (signature == "TTS") return unboxed<R, T, T, S>(op);
  if (signature == "TTTSS") return unboxed<R, T, T, T, S, S>(op);
  if (signature == "WT") return unboxed<W, W, T>(op);
  if (signature == "WTS") return unboxed<W, W, T, S>(op);
  return std::nullopt;
}

}  // namespace anynpu::backend
