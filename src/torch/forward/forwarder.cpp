#include "torch/forward/forwarder.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/CallOnce.h>
#include <c10/util/ScopeExit.h>

#include <optional>
#include <span>
#include <utility>

#include "runtime/capture.h"
#include "runtime/devices.h"
#include "runtime/error.h"
#include "runtime/host/host_stream.h"
#include "torch/device/allocator.h"
#include "torch/device/engine_scope.h"
#include "torch/device/generator.h"
#include "torch/device/storage.h"
#include "torch/device/streams.h"
#include "torch/forward/index_guard.h"
#include "torch/forward/nz_vectors.h"
#include "torch/forward/operator_traits.h"
#include "torch/forward/recorded_call.h"
#include "torch/forward/saturation.h"
#include "torch/forward/twins.h"
#include "torch/forward/values.h"
#include "torch/measure/timeline.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend {
namespace {

using Kind = OperatorTraits::Argument::Kind;
using Queueing = OperatorTraits::Queueing;

// The family whose meta function is running on this thread, and will call its out= overload.
thread_local std::string_view t_presized_family;
// Whether the outputs that it passes are new, and to be laid out by rows.
thread_local bool t_restrides_outputs = false;

const Allocation* allocation_under(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return storage ? allocation_of(storage.data_ptr()) : nullptr;
}

// One call of one operator.
class ForwardedCall {
 public:
  ForwardedCall(const c10::OperatorHandle& op, const OperatorTraits& traits, c10::DispatchKey key,
                torch::jit::Stack& stack)
      : op_(op), traits_(traits), engine_keys_(key), stack_(stack) {
    find_device();
  }

  void run() {
    if (spans_devices_) [[unlikely]] {
      return op_.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, stack_);
    }
    Stream& stream = current_stream(device_);
    if ((dtypes_ & traits_.rules.ruled_dtypes()) != 0 && t_presized_family != traits_.family)
        [[unlikely]] {
      traits_.rules.check(torch::jit::last(stack_, traits_.argument_count));
    }
    if (has_nz_vector_ && t_presized_family != traits_.family) [[unlikely]] {
      check_nz_vectors(op_.schema(), torch::jit::last(stack_, traits_.argument_count));
    }
    if (t_presized_family == traits_.family) {
      if (t_restrides_outputs) restride_outputs();
      launch(stream);
    } else if (PyTorchResults::active()) {
      launch(stream);
    } else {
      run_as_on_ascend(stream);
    }
  }

 private:
  void launch(Stream& stream) {
    if ((dtypes_ & traits_.gap.dtypes()) != 0 && traits_.gap.fill(op_, stack_)) return;
    trace::active() ? run_traced(stream) : run_on(stream);
  }

  void run_as_on_ascend(Stream& stream) {
    const ResultForm& form = traits_.results;
    std::vector<at::Tensor> written;  // By an operator that does not return them.
    if (form.saturated && traits_.return_count == 0) {
      for_each_argument(/*written=*/true, [&](const at::Tensor& one) { written.push_back(one); });
    }
    const bool permutes = form.elementwise && any_strided_ && operands_permute();
    if (permutes && form.contiguous && traits_.queueing == Queueing::kThroughOut) {
      run_through_out(/*restrides=*/true);
    } else {
      if (permutes && traits_.queueing == Queueing::kIfPresized) size_empty_outputs();
      launch(stream);
    }
    form.finish(last(traits_.return_count));
    for (const at::Tensor& tensor : written) saturate(tensor);
  }

  template <class Visit>
  void for_each_argument(bool written, const Visit& visit) {
    const std::span<c10::IValue> values = last(traits_.argument_count);
    for (const OperatorTraits::Argument& argument : traits_.arguments) {
      if (argument.written == written) for_each_tensor(values[argument.position], visit);
    }
  }

  bool operands_permute() {
    OperandOrder order;
    for_each_argument(/*written=*/false, [&](const at::Tensor& operand) { order.see(operand); });
    return order.permutes();
  }

  void restride_outputs() {
    for_each_argument(/*written=*/true, [](const at::Tensor& out) {
      out.unsafeGetTensorImpl()->empty_tensor_restride(c10::MemoryFormat::Contiguous);
    });
  }

  // Composites such as abs() pass an empty `out`, which the kernel would lay out like its input.
  void size_empty_outputs() {
    at::DimVector sizes;
    for_each_argument(/*written=*/false, [&](const at::Tensor& operand) {
      sizes = at::infer_size_dimvector(sizes, operand.sizes());
    });
    for_each_argument(/*written=*/true, [&](const at::Tensor& out) {
      if (out.numel() == 0) out.resize_(sizes);
    });
  }

  // PyTorch's composite kernel of a structured operator runs its meta function on the npu tensors.
  void run_through_out(bool restrides) {
    const std::string_view outer = std::exchange(t_presized_family, traits_.family);
    const bool outer_restrides = std::exchange(t_restrides_outputs, restrides);
    const auto restore = c10::make_scope_exit([&] {
      t_presized_family = outer;
      t_restrides_outputs = outer_restrides;
    });
    const c10::impl::ExcludeDispatchKeyGuard below_autograd(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    op_.redispatchBoxed(c10::DispatchKeySet(), &stack_);
  }

  [[gnu::noinline]] void run_traced(Stream& stream) {
    TracedCall call(traits_.name, stream);
    bool synchronizes = traits_.synchronizes;
    const std::span<c10::IValue> values = last(traits_.argument_count);
    for (const OperatorTraits::Argument& argument : traits_.arguments) {
      for_each_tensor(values[argument.position], [&](const at::Tensor& tensor) {
        call.add(tensor, argument.written, argument.indexed);
        // Indexing with a mask counts its elements first.
        synchronizes |= traits_.name == "aten::index" && argument.position == 1 &&
                        tensor.element_size() == 1 && !tensor.is_cpu();
      });
    }
    call.launch();
    run_on(stream);
    if (synchronizes) call.synchronized();
    for (const c10::IValue& result : last(traits_.return_count)) {
      for_each_tensor(result, [&](const at::Tensor& tensor) { call.add_result(tensor); });
    }
    call.launch();
  }

  void run_on(Stream& stream) {
    if (capture_of(stream) != nullptr) [[unlikely]]
      return capture(stream);
    if (traits_.synchronizes) synchronize_visibly(stream);
    Turn turn(stream);
    if (!turn && !traits_.synchronizes && try_to_queue(*stream.as_host())) return;
    turn.await();
    run_here(stream);
    // Such a kernel has waited for the stream by itself.
    if (((must_wait_ || traits_.synchronizes) && any_fault()) ||
        (stream.as_host() == nullptr && settings().launch_blocking)) {
      stream.synchronize();
    }
  }

  GuardedKernel kernel() const { return {op_, engine_keys_, traits_.index_rule}; }
  std::span<c10::IValue> last(size_t count) { return std::span(stack_).last(count); }

  // The host engine could mix devices freely, so the checks of an accelerator are made here.
  void find_device() {
    const std::span<c10::IValue> values = last(traits_.argument_count);
    std::optional<c10::Device> stray;
    const auto meet = [&](c10::Device device) {
      if (!device.is_privateuseone() || (device_ >= 0 && device.index() != device_)) {
        stray = device;
      } else {
        device_ = device.index();
      }
    };
    for (const OperatorTraits::Argument& argument : traits_.arguments) {
      const c10::IValue& value = values[argument.position];
      if (argument.kind == Kind::kDevice && !value.isNone()) meet(npu(index_of(value.toDevice())));
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        const bool is_scalar = tensor.is_cpu() && tensor.dim() == 0 && !argument.written;
        if (tensor.is_cpu() && argument.may_be_on_cpu && !is_scalar) {
          must_wait_ = true;  // The caller may change it once we return.
        } else if (!is_scalar) {
          meet(tensor.device());
          if (const Allocation* allocation = allocation_under(tensor)) {
            // The tensors of a long list, such as an optimizer's, are seldom in the CPU's cache.
            __builtin_prefetch(allocation->twin.unsafeGetStorageImpl(), /*for a write*/ 1);
            has_nz_vector_ |= is_nz_vector(tensor, *allocation);
          }
          ++tensor_count_;
          any_strided_ |= traits_.results.elementwise && !tensor.is_contiguous();
          dtypes_ |= dtype_bit(tensor.scalar_type());
          must_wait_ |= argument.may_be_on_cpu && tensor.element_size() == 1;  // A mask.
        }
      });
    }
    if (device_ < 0) device_ = current_device();  // Only a generator or an option led here.
    // PyTorch's loop over the lists serves, and each of its calls is checked.
    spans_devices_ = stray && traits_.name.starts_with("aten::_foreach_") &&
                     op_.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
    if (stray && !spans_devices_) {
      throw Error(ErrorDomain::kOps, ErrorCode::kParam,
                  concat(traits_.name,
                         ": Expected all tensors to be on the same device, but found "
                         "at least two devices, ",
                         npu(device_), " and ", *stray, "!"));
    }
  }

  void replace_arguments(Twins& twins, bool for_later) {
    twins.reserve(tensor_count_);
    const std::span<c10::IValue> values = last(traits_.argument_count);
    for (const OperatorTraits::Argument& argument : traits_.arguments) {
      c10::IValue& value = values[argument.position];
      if (argument.kind == Kind::kGenerator) {
        value = engine_generator(value.toOptional<at::Generator>(), device_);
      } else if (argument.kind == Kind::kDevice) {
        value = engine_device(device_);
      } else {
        map_tensors(value, [&](at::Tensor tensor) {
          if (tensor.is_privateuseone()) return twins.alias(std::move(tensor), argument.written);
          return for_later && tensor.defined() ? snapshot(tensor) : tensor;
        });
      }
    }
  }

  void run_here(Stream& stream) {
    const SpanScope span(stream);
    const EngineScope scope(stream);
    Twins twins(traits_.name, device_, traits_.reads_requires_grad);
    replace_arguments(twins, /*for_later=*/false);
    std::optional<CudaGeneratorLoan> loan;
    if (traits_.draws_without_generator && stream.as_host() == nullptr) loan.emplace(device_);

    // A kernel may resize `out` and then throw, so the arguments are updated either way.
    try {
      kernel()(stream, stack_);
    } catch (const c10::OutOfMemoryError& error) {
      twins.write_back();
      rethrow_out_of_memory(error, device_);
    } catch (...) {
      twins.write_back();
      throw;
    }
    twins.write_back();
    for (c10::IValue& result : last(traits_.return_count)) {
      map_tensors(result, [&](at::Tensor tensor) { return twins.adopt_result(std::move(tensor)); });
    }
  }

  void capture(Stream& stream) {
    check_capturable(op_, traits_, stream, stack_);
    if (stream.as_host() == nullptr) {
      run_here(stream);
    } else if (!try_to_queue(*stream.as_host())) {
      record_call(op_, traits_, stream, stack_);
    }
  }

  bool try_to_queue(HostStream& stream) {
    if (must_wait_) return false;
    if (traits_.queueing == Queueing::kThroughOut) {
      run_through_out(/*restrides=*/false);
      return true;
    }
    if (traits_.queueing == Queueing::kAlways ||
        (traits_.queueing == Queueing::kIfPresized && t_presized_family == traits_.family)) {
      queue(stream);
      return true;
    }
    return false;
  }

  // The results of such an operator are the arguments that it writes.
  void queue(HostStream& stream) {
    const SpanScope span(stream);
    const std::span<c10::IValue> values = last(traits_.argument_count);
    c10::SmallVector<c10::IValue, 2> results;
    for (const OperatorTraits::Argument& argument : traits_.arguments) {
      if (argument.written) results.push_back(values[argument.position]);
    }
    {
      const EngineScope scope(stream);
      Twins twins(traits_.name, device_);
      replace_arguments(twins, /*for_later=*/true);
    }
    torch::jit::Stack arguments(std::move_iterator(values.begin()),
                                std::move_iterator(values.end()));
    stream.launch(traits_.name, [kernel = kernel(), &stream, arguments = std::move(arguments)] {
      const EngineScope scope(stream);
      // A copy: boxed kernels with several out= results use them after dropping their
      // arguments.
      torch::jit::Stack stack = arguments;
      kernel(stream, stack);
    });
    torch::jit::drop(stack_, traits_.argument_count);
    stack_.insert(stack_.end(), results.begin(), results.end());
  }

  const c10::OperatorHandle& op_;
  const OperatorTraits& traits_;
  c10::DispatchKeySet engine_keys_;
  torch::jit::Stack& stack_;
  int device_ = -1;
  size_t tensor_count_ = 0;
  DTypeSet dtypes_ = 0;
  bool must_wait_ = false;
  bool any_strided_ = false;
  bool spans_devices_ = false;
  bool has_nz_vector_ = false;
};

class Forwarder final : public c10::OperatorKernel {
 public:
  Forwarder(c10::DispatchKey npu_key, Wrapper wrapper)
      : npu_key_(npu_key), key_(engine_key(npu_key)), wrapper_(wrapper) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    // Not at registration: a process uses few of the operators.
    c10::call_once(once_, [&] { traits_ = std::make_unique<OperatorTraits>(op, npu_key_); });
    const auto call = [&] { ForwardedCall(op, *traits_, key_, *stack).run(); };
    wrapper_ == nullptr ? call() : wrapper_(op, *stack, call);
  }

 private:
  c10::DispatchKey npu_key_;
  c10::DispatchKey key_;
  Wrapper wrapper_;
  c10::once_flag once_;
  std::unique_ptr<OperatorTraits> traits_;
};

}  // namespace

c10::BoxedKernel make_forwarder(c10::DispatchKey npu_key, Wrapper wrapper) {
  return c10::BoxedKernel::makeFromFunctor(std::make_unique<Forwarder>(npu_key, wrapper));
}

}  // namespace anynpu::backend
