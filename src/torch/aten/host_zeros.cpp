// A server takes most of a device for its cache, and fills that with zeros. PyTorch's CPU kernel
// would write every page, and so take as much of the machine's memory.

#include <cmath>
#include <memory>

#include "runtime/host/host_stream.h"
#include "runtime/host/pages.h"
#include "torch/aten/host_kernels.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/forwarder.h"
#include "torch/forward/operator_rules.h"
#include "torch/forward/twins.h"
#include "torch/measure/timeline.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend {
namespace {

bool has_no_bit_set(const c10::Scalar& value) {
  return !value.isComplex() && value.toDouble() == 0 && !std::signbit(value.toDouble());
}

// For zero_(self) and fill_(self, value).
class LazyZeros final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const at::Tensor& self = torch::jit::peek(*stack, 0, count).toTensor();
    if (self.nbytes() < kLazyZeroBytes || !self.is_non_overlapping_and_dense() ||
        self._is_zerotensor() || (count == 2 && !has_no_bit_set(stack->back().toScalar()))) {
      forwarder_.callBoxed(op, keys, stack);
      return;
    }
    OperatorRules(op.schema()).check(torch::jit::last(*stack, count));
    launch(op.schema().name(), self);
    torch::jit::drop(*stack, count - 1);  // The first is the result.
  }

 private:
  static void launch(std::string_view name, const at::Tensor& self) {
    check_readable(name, self);
    Stream& stream = current_stream(self.device().index());
    if (trace::active()) trace_launch(name, stream, {}, {self});
    const SpanScope span(stream);
    stream.as_host()->launch(name, [twin = twin_of(self.storage()), start = self.mutable_data_ptr(),
                                    bytes = self.nbytes()] { zero_bytes(start, bytes); });
  }

  c10::BoxedKernel forwarder_ = make_forwarder(c10::DispatchKey::PrivateUse1);
};

}  // namespace

void register_host_zeros(torch::Library& aten) {
  for (const char* name : {"zero_", "fill_.Scalar"}) {
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<LazyZeros>());
    aten.impl(name, torch::dispatch(c10::DispatchKey::PrivateUse1, std::move(kernel)));
  }
}

}  // namespace anynpu::backend
