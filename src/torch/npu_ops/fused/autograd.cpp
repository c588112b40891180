// The gradients of this folder's operators. Everything here goes through the dispatcher, so that
// torch.compile can trace it.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>

#include "runtime/rule_table.h"
#include "torch/npu_ops/fused/fused.h"
#include "torch/npu_ops/operator.h"

namespace anynpu::backend::fused {
namespace {

using Tensors = torch::autograd::variable_list;
using Attributes = std::vector<c10::IValue>;
using T = const Tensor&;
using Maybe = const MaybeTensor&;

const Operator<Tensors2(T, T, double)> kRmsNorm("npu::npu_rms_norm");
const Operator<Tensors2(T, T, T, T)> kRmsNormGrad("npu::npu_rms_norm_backward");
const Operator<Tensors4(T, T, T, T, double, bool)> kAddLayerNorm("npu::npu_add_layer_norm");
const Operator<Tensors4(Maybe, T, T, T, T, T, Maybe)> kAddLayerNormGrad(
    "npu::npu_add_layer_norm_backward");
const Operator<Tensor(T, int64_t)> kSwiglu("npu::npu_swiglu");
const Operator<Tensor(T, T, int64_t)> kSwigluGrad("npu::npu_swiglu_backward");
const Operator<Tensors2(T, int64_t, int64_t, bool)> kGeglu("npu::npu_geglu");
const Operator<Tensor(T, T, T, int64_t, int64_t, bool)> kGegluGrad("npu::npu_geglu_grad");
const Operator<Tensor(T)> kFastGelu("npu::npu_fast_gelu");
const Operator<Tensor(T, T)> kFastGeluGrad("npu::npu_fast_gelu_backward");
const Operator<Tensor(T, T, T, std::string_view, Maybe)> kRotaryMul("npu::npu_rotary_mul");
const Operator<Tensors3(T, T, T, T, std::string_view)> kRotaryMulGrad(
    "npu::npu_rotary_mul_backward");
const Operator<Tensor(T, T, T, std::string_view)> kRotaryMulInputGrad(
    "anynpu::_rotary_mul_input_grad");

// What a call leaves for its backward pass.
struct History {
  Tensors results;  // Those that are differentiable.
  Tensors saved;
  Attributes attributes;
};

// A Rule's `backward(grads, saved, attributes)` returns a gradient for each input. Autograd casts
// each to its input's dtype.
template <class Rule>
struct Node : torch::autograd::Function<Node<Rule>> {
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList /*inputs*/,
                         const History& history) {
    context->save_for_backward(history.saved);
    context->saved_data["attributes"] = c10::ivalue::Tuple::create(history.attributes);
    return history.results;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    Tensors input_grads =
        Rule::backward(grads, context->get_saved_variables(),
                       context->saved_data["attributes"].toTupleRef().elements().vec());
    input_grads.emplace_back();  // For the history.
    return input_grads;
  }
};

// The results are new tensors, so they get their history in place.
template <class Rule, class MakeHistory>
void record(at::TensorList inputs, const MakeHistory& make_history) {
  if (std::ranges::any_of(inputs, tracked)) Node<Rule>::apply(inputs, make_history());
}

struct RmsNorm {
  static Tensors2 forward(T x, T gamma, double epsilon) {
    Tensors2 out = kRmsNorm.below_autograd(x, gamma, epsilon);
    record<RmsNorm>({x, gamma}, [&] { return History{{get<0>(out)}, {x, gamma, get<1>(out)}}; });
    return out;
  }

  static Tensors backward(const Tensors& grads, const Tensors& saved, const Attributes& /*none*/) {
    const auto [dx, dgamma] = kRmsNormGrad(grads[0], saved[0], saved[1], saved[2]);
    return {dx, dgamma};
  }
};

struct AddLayerNorm {
  static Tensors4 forward(T x1, T x2, T gamma, T beta, double epsilon, bool additional_output) {
    Tensors4 out = kAddLayerNorm.below_autograd(x1, x2, gamma, beta, epsilon, additional_output);
    record<AddLayerNorm>({x1, x2, gamma, beta}, [&] {
      const auto& [y, mean, rstd, sum] = out;
      return History{{y, sum}, {x1, x2, rstd, mean, gamma}};
    });
    return out;
  }

  static Tensors backward(const Tensors& grads, const Tensors& saved, const Attributes& /*none*/) {
    const auto [dx1, dx2, dgamma, dbeta] =
        kAddLayerNormGrad(grads[0], saved[0], saved[1], saved[2], saved[3], saved[4], grads[1]);
    return {dx1, dx2, dgamma, dbeta};
  }
};

struct Swiglu {
  static Tensor forward(T x, int64_t dim) {
    Tensor y = kSwiglu.below_autograd(x, dim);
    record<Swiglu>(x, [&] { return History{{y}, {x}, {dim}}; });
    return y;
  }

  static Tensors backward(const Tensors& grads, const Tensors& saved,
                          const Attributes& attributes) {
    return {kSwigluGrad(grads[0], saved[0], attributes[0].toInt())};
  }
};

struct Geglu {
  static Tensors2 forward(T x, int64_t dim, int64_t approximate, bool activate_left) {
    Tensors2 out = kGeglu.below_autograd(x, dim, approximate, activate_left);
    record<Geglu>(x, [&] {
      return History{{get<0>(out)}, {x, get<1>(out)}, {dim, approximate, activate_left}};
    });
    return out;
  }

  static Tensors backward(const Tensors& grads, const Tensors& saved,
                          const Attributes& attributes) {
    return {kGegluGrad(grads[0], saved[0], saved[1], attributes[0].toInt(), attributes[1].toInt(),
                       attributes[2].toBool())};
  }
};

struct FastGelu {
  static Tensor forward(T x) {
    Tensor y = kFastGelu.below_autograd(x);
    record<FastGelu>(x, [&] { return History{{y}, {x}}; });
    return y;
  }

  static Tensors backward(const Tensors& grads, const Tensors& saved, const Attributes& /*none*/) {
    return {kFastGeluGrad(grads[0], saved[0])};
  }
};

// x is kept only for the gradients of cos and sin, which few models want.
struct RotaryMul {
  static Tensor forward(T x, T cos, T sin, std::string_view mode, Maybe rotate) {
    Tensor y = kRotaryMul.below_autograd(x, cos, sin, mode, rotate);
    const bool learns_angles = tracked(cos) || tracked(sin);
    if (is_given(rotate) && (tracked(x) || learns_angles || tracked(*rotate)) &&
        !enforced(rules::kRotateMatrixGrad, "npu_rotary_mul: rotate is given")) {
      return rotate_by_matrix(x, cos, sin, *rotate);
    }
    record<RotaryMul>({x, cos, sin}, [&] {
      return History{{y}, {learns_angles ? x : Tensor(), cos, sin}, {mode}};
    });
    return y;
  }

  static Tensors backward(const Tensors& grads, const Tensors& saved,
                          const Attributes& attributes) {
    const std::string_view mode = attributes[0].toStringView();
    if (!saved[0].defined())
      return {kRotaryMulInputGrad(grads[0], saved[1], saved[2], mode), {}, {}};
    const auto [dx, dcos, dsin] = kRotaryMulGrad(grads[0], saved[0], saved[1], saved[2], mode);
    return {dx, dcos, dsin};
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(npu, Autograd, m) {
  m.impl("npu_rms_norm", TORCH_FN(RmsNorm::forward));
  m.impl("npu_add_layer_norm", TORCH_FN(AddLayerNorm::forward));
  m.impl("npu_swiglu", TORCH_FN(Swiglu::forward));
  m.impl("npu_geglu", TORCH_FN(Geglu::forward));
  m.impl("fast_gelu", TORCH_FN(FastGelu::forward));
  m.impl("npu_fast_gelu", TORCH_FN(FastGelu::forward));
  m.impl("npu_rotary_mul", TORCH_FN(RotaryMul::forward));
}

}  // namespace anynpu::backend::fused
