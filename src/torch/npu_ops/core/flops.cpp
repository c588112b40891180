#include "torch/npu_ops/core/flops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "torch/npu_ops/core/binding.h"

namespace anynpu::backend {
namespace {

int64_t ratio(int64_t total, int64_t parts) { return parts == 0 ? 0 : total / parts; }

template <size_t kLeft>
int64_t product(const Arguments& args) {
  return product_flops(args.at(kLeft).toTensor(), args.at(kLeft + 1).toTensor());
}

// Each weight meets each position of the output; when transposed, of the input.
int64_t convolution(const Arguments& args) {
  const at::Tensor input = args.tensor("input");
  const at::Tensor weight = args.tensor("weight");
  int64_t positions = input.size(0);
  for (int64_t axis = 2; axis < input.dim(); ++axis) {
    const auto option = [&](std::string_view name) {
      const auto values = args[name].toListRef();
      return values.at(values.size() == 1 ? 0 : axis - 2).toInt();
    };
    const int64_t reach = option("dilation") * (weight.size(axis) - 1) + 1;
    positions *=
        args["transposed"].toBool()
            ? input.size(axis)
            : ratio(input.size(axis) + 2 * option("padding") - reach, option("stride")) + 1;
  }
  return 2 * positions * weight.numel();
}

int64_t convolution_backward(const Arguments& args) {
  const auto wanted = args["output_mask"].toListRef();
  return convolution(args) * (int64_t{wanted.at(0).toBool()} + int64_t{wanted.at(1).toBool()});
}

template <int64_t kTimes>
int64_t stock_attention(const Arguments& args) {
  return kTimes * attention_flops(args, args.tensor("key").size(-2));
}

using Formula = int64_t (*)(const Arguments&);

using Formulas = std::unordered_map<std::string_view, Formula>;

Formulas all_formulas() {
  // matmul, linear, einsum and scaled_dot_product_attention call these.
  Formulas formulas{
      {"aten::mm", product<0>},
      {"aten::bmm", product<0>},
      {"aten::mv", product<0>},
      {"aten::dot", product<0>},
      {"aten::addmm", product<1>},
      {"aten::addmm_", product<1>},
      {"aten::addmv", product<1>},
      {"aten::baddbmm", product<1>},
      {"aten::baddbmm_", product<1>},
      {"aten::convolution", convolution},
      {"aten::convolution_backward", convolution_backward},
      {"aten::_scaled_dot_product_flash_attention_for_cpu", stock_attention<1>},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", stock_attention<2>},
      {"aten::_scaled_dot_product_fused_attention_overrideable", stock_attention<1>},
      {"aten::_scaled_dot_product_fused_attention_overrideable_backward", stock_attention<2>},
      {"aten::_scaled_dot_product_efficient_attention", stock_attention<1>},
      {"aten::_scaled_dot_product_efficient_attention_backward", stock_attention<2>},
      {"aten::_scaled_dot_product_cudnn_attention", stock_attention<1>},
      {"aten::_scaled_dot_product_cudnn_attention_backward", stock_attention<2>},
  };
  for (const Operator* op : Operator::all()) {
    formulas.emplace(op->binding().schema().name(), op->record().flops);
  }
  return formulas;
}

Formula formula_for(std::string_view name) {
  static const auto* const formulas = new Formulas(all_formulas());
  const auto found = formulas->find(name);
  return found == formulas->end() ? nullptr : found->second;
}

std::mutex g_mutex;
std::optional<at::CallbackHandle> g_callback;
std::atomic<bool> g_paused{false};
std::atomic<int64_t> g_recorded{0};
std::atomic<int64_t> g_traversed{0};

// What a counted operator calls, itself under autocast included, is part of its count.
thread_local bool t_inside = false;

struct Pending final : at::ObserverContext {
  int64_t flops = 0;
  int exceptions = std::uncaught_exceptions();
};

// A tensor subclass is counted by the calls that it makes on real tensors, if any.
bool is_real_npu_call(const at::RecordFunction& call) {
  bool on_npu = false;
  for (const c10::IValue& value : call.inputs()) {
    if (!value.isTensor()) continue;
    if (value.toTensor().key_set().has_any(c10::python_ks)) return false;
    on_npu |= value.toTensor().is_privateuseone();
  }
  return on_npu;
}

std::unique_ptr<at::ObserverContext> on_enter(const at::RecordFunction& call) {
  const Formula formula = t_inside ? nullptr : formula_for(call.name());
  if (formula == nullptr || !is_real_npu_call(call)) return nullptr;
  auto pending = std::make_unique<Pending>();
  try {
    const auto op = c10::Dispatcher::singleton().findSchema(call.operator_name().value());
    pending->flops = formula({op.value().schema(), {call.inputs().data(), call.inputs().size()}});
  } catch (const std::exception&) {
    return nullptr;  // The operator will say what is wrong with its arguments.
  }
  t_inside = true;
  return pending;
}

void on_leave(const at::RecordFunction& /*call*/, at::ObserverContext* context) {
  if (context == nullptr) return;
  t_inside = false;
  const auto* pending = static_cast<Pending*>(context);
  if (std::uncaught_exceptions() > pending->exceptions) return;
  g_traversed += pending->flops;
  if (!g_paused) g_recorded += pending->flops;
}

}  // namespace

int64_t product_flops(const at::Tensor& left, const at::Tensor& right) {
  return 2 * left.numel() * (right.dim() > 1 ? right.size(-1) : 1);
}

int64_t attention_flops(const Arguments& args, int64_t key_length) {
  const int64_t queries = args.tensor("query").numel();
  const int64_t value_width = args.tensor("value").size(-1);
  return (queries + ratio(queries * value_width, args.tensor("key").size(-1))) * key_length;
}

void start_counting_flops() {
  const std::scoped_lock lock(g_mutex);
  if (g_callback) return;
  g_callback = at::addGlobalCallback(at::RecordFunctionCallback(on_enter, on_leave)
                                         .needsInputs(true)
                                         .scopes({at::RecordScope::FUNCTION}));
}

void stop_counting_flops() {
  const std::scoped_lock lock(g_mutex);
  if (const auto callback = std::exchange(g_callback, {})) at::removeCallback(*callback);
  g_paused = false;
  g_recorded = g_traversed = 0;
}

void pause_counting_flops(bool paused) { g_paused = paused; }

std::array<int64_t, 2> counted_flops() { return {g_recorded, g_traversed}; }

}  // namespace anynpu::backend
