#include <ATen/TensorOperators.h>

#include <functional>

#include "ops/activation/swiglu.h"
#include "torch/graph/graph.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/matmul/gpu_product.h"
#include "torch/npu_ops/matmul/layer.h"
#include "torch/npu_ops/moe/experts.h"

namespace anynpu::backend::moe {
namespace {

using matmul::multiply_into;
using Epilogue = ops::GroupedMatmul::Epilogue;

// On the host, so many rows go through both products while they are in the cache.
constexpr int64_t kHostBlockRows = 512;

bool fits_gpu(const Op& op, const Experts& experts) {
  return matmul::fits_gpu_product(op, experts.rows(), experts.down);
}

// Where our kernels do not run, the host reads the ends and calls PyTorch's products. A graph does
// so at each replay. `finish` gets the first row after the experts'.
void for_each_expert(Op& op, const Tensor& ends, const std::function<void(const Group&)>& visit,
                     const std::function<void(int64_t)>& finish) {
  const auto run = [ends, visit, finish, name = op.name()] {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    const at::NoGradGuard no_grad;
    Group group{-1, 0, 0};
    for (const int64_t end : TorchCall(name, ends).read(ends)) {
      group = {group.index + 1, group.end, end};
      visit(group);
    }
    finish(group.end);
  };
  if (graph_of(op.stream()) == nullptr) return run();
  run_at_replay(op.stream(), op.name(), run);
}

// Its gradient, if one is given.
Tensor expert_swiglu(const Tensor& hidden, const Tensor& grad = {}) {
  TorchCall call("moe_experts", hidden);
  ops::Tensor result;
  if (grad.defined()) {
    ops::swi_glu_grad(call, call.dense("grad", grad), call.dense("hidden", hidden), -1, result);
  } else {
    ops::swi_glu(call, call.dense("hidden", hidden), -1, result);
  }
  return call.made(result);
}

Tensor expert_product(const Tensor& x, const Tensor& weight) {
  const Tensor y = x.new_empty({x.size(0), weight.size(1)});
  multiply_into(y, x, weight);
  return y;
}

void apply_by_expert(Op& op, const Experts& experts, const Tensor& x, const Tensor& hidden,
                     const Tensor& y) {
  const int64_t block_rows = op.on_host() ? kHostBlockRows : experts.rows();
  const auto visit = [=](const Group& group) {
    const int64_t blocks = (group.size() + block_rows - 1) / block_rows;
    for (int64_t i = 0; i < blocks; ++i) {
      const Group block{group.index, group.begin + group.size() * i / blocks,
                        group.begin + group.size() * (i + 1) / blocks};
      const Tensor first =
          hidden.defined() ? block.of(hidden) : x.new_empty({block.size(), 2 * experts.width()});
      multiply_into(first, x.index_select(0, block.of(experts.tokens)),
                    experts.gate_up[group.index]);
      multiply_into(block.of(y), expert_swiglu(first), experts.down[group.index]);
    }
  };
  for_each_expert(op, experts.ends, visit, [=](int64_t end) {
    y.slice(0, end).zero_();
    if (hidden.defined()) hidden.slice(0, end).zero_();
  });
}

void differentiate_by_expert(Op& op, const Experts& experts, const Tensor& grad, const Tensor& x,
                             const Tensor& hidden, const ExpertGradients& to) {
  const auto visit = [=](const Group& group) {
    const int64_t expert = group.index;
    if (group.size() == 0) {
      for (const Tensor& all : {to.gate_up, to.down}) {
        if (all.defined()) all[expert].zero_();
      }
      return;
    }
    const Tensor tokens = group.of(experts.tokens), probs = group.of(experts.probs).unsqueeze(1);
    const Tensor rows_grad = grad.index_select(0, tokens);
    const Tensor activation = expert_swiglu(group.of(hidden));
    const Tensor unweighted = expert_product(rows_grad, experts.down[expert].t());
    group.of(to.prob_parts[0]).copy_((unweighted.to(at::kFloat) * activation).sum(1));
    const Tensor hidden_grad = expert_swiglu(group.of(hidden), unweighted.mul_(probs));
    multiply_into(group.of(to.rows), hidden_grad, experts.gate_up[expert].t());
    if (!to.down.defined()) return;
    multiply_into(to.down[expert], activation.mul_(probs).t(), rows_grad);
    multiply_into(to.gate_up[expert], x.index_select(0, tokens).t(), hidden_grad);
  };
  for_each_expert(op, experts.ends, visit, [=](int64_t end) {
    to.rows.slice(0, end).zero_();
    to.prob_parts.slice(1, end).zero_();
  });
}

}  // namespace

Tensor apply_experts(Op& op, const Experts& experts, const Tensor& x, const Tensor& hidden) {
  const Tensor y = x.new_empty({experts.rows(), x.size(1)});
  if (!fits_gpu(op, experts)) {
    apply_by_expert(op, experts, x, hidden, y);
    return y;
  }
  const Tensor activation = x.new_empty({experts.rows(), experts.width()});
  matmul::gpu_product(op, {x, experts.tokens}, experts.gate_up, experts.ends, activation,
                      {.epilogue = Epilogue::kSwiGlu, .hidden = op.dense("hidden", hidden).data});
  matmul::gpu_product(op, {activation}, experts.down, experts.ends, y);
  return y;
}

// After "SonicMoE" (Guo and others, 2025): a row's weight is applied to the activation, whose
// product with its gradient gives the weight's, so the second product's output is not needed.
void differentiate_experts(Op& op, const Experts& experts, const Tensor& grad, const Tensor& x,
                           const Tensor& hidden, ExpertGradients& gradients) {
  constexpr int64_t kDotColumns = ops::GroupedMatmul::kDotColumns;
  const bool on_gpu = fits_gpu(op, experts);
  const int64_t parts = on_gpu ? (experts.width() + kDotColumns - 1) / kDotColumns : 1;
  gradients.rows = grad.new_empty({experts.rows(), grad.size(1)});
  gradients.prob_parts = experts.probs.new_empty({parts, experts.rows()});
  if (!on_gpu) return differentiate_by_expert(op, experts, grad, x, hidden, gradients);

  const matmul::Rows rows_grad{matmul::with_aligned_rows(grad), experts.tokens};
  const Tensor weighted = grad.new_empty({experts.rows(), experts.width()});
  const Tensor hidden_grad = grad.new_empty(hidden.sizes());
  matmul::gpu_product(op, rows_grad, experts.down.mT(), experts.ends, weighted,
                      {.epilogue = Epilogue::kSwiGluGrad,
                       .hidden = op.dense("hidden", matmul::with_aligned_rows(hidden)).data,
                       .hidden_grad = op.dense("hidden_grad", hidden_grad).data,
                       .probs = op.dense("probs", experts.probs).as<float>(),
                       .dots = op.dense("dots", gradients.prob_parts).as<float>()});
  matmul::gpu_product(op, {hidden_grad}, experts.gate_up.mT(), experts.ends, gradients.rows);
  if (!gradients.down.defined()) return;
  matmul::gpu_outer_product(op, {weighted}, rows_grad, experts.ends, gradients.down);
  matmul::gpu_outer_product(op, {x, experts.tokens}, {hidden_grad}, experts.ends,
                            gradients.gate_up);
}

}  // namespace anynpu::backend::moe
