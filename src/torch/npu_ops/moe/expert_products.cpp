#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <atomic>
#include <functional>

#include "ops/activation/kernels.h"
#include "runtime/host/parallel.h"
#include "torch/device/storage.h"
#include "torch/forward/twins.h"
#include "torch/graph/graph.h"
#include "torch/npu_ops/core/indices.h"
#include "torch/npu_ops/matmul/gpu_product.h"
#include "torch/npu_ops/matmul/layer.h"
#include "torch/npu_ops/moe/experts.h"
#include "torch/trace/accesses.h"

namespace anynpu::backend::moe {
namespace {

using matmul::multiply_into;
using Epilogue = ops::GroupedMatmul::Epilogue;

// On the host, so many rows go through both products while they are in the cache.
constexpr int64_t kHostBlockRows = 512;

bool fits_gpu(const Op& op, const Experts& experts) {
  return matmul::fits_gpu_product(op, experts.rows(), experts.down);
}

// What either pass reads and writes. Those of the other pass are undefined.
struct ExpertOperands {
  Experts experts;
  Tensor x, hidden, y, grad;
  ExpertGradients to;

  // The CPU's tensors over the same bytes.
  ExpertOperands twins() const {
    ExpertOperands all = *this;
    for (Tensor* one : {&all.experts.gate_up, &all.experts.down, &all.experts.tokens,
                        &all.experts.probs, &all.x, &all.hidden, &all.y, &all.grad, &all.to.rows,
                        &all.to.prob_parts, &all.to.gate_up, &all.to.down}) {
      if (!one->defined()) continue;
      check_readable("moe_experts", *one);
      *one = view_over(twin_of(one->storage()), *one);
    }
    return all;
  }

  void trace(std::string_view name, Stream& stream) const {
    const bool forward = y.defined();
    trace_launch(name, stream,
                 {experts.gate_up, experts.down, experts.tokens, experts.probs, x, grad,
                  forward ? Tensor() : hidden},
                 {forward ? hidden : Tensor(), y, to.rows, to.prob_parts, to.gate_up, to.down});
  }
};

using VisitBlock = void (*)(const ExpertOperands& operands, const Group& block);

// Threads meet once, and not after each small product. Only a block with a large share of the
// rows is left to PyTorch to share among them.
void visit_on_host(const ExpertOperands& operands, std::vector<Group> blocks, VisitBlock visit) {
  const int64_t rows = blocks.back().end, threads = at::get_num_threads();
  std::ranges::stable_sort(blocks, std::greater(), &Group::size);
  std::atomic<size_t> next = 0;
  const auto visit_one = [&](const Group& block) {
    const c10::InferenceMode no_autograd;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    visit(operands, block);
  };
  while (next < blocks.size() && blocks[next].size() * 2 * threads > rows)
    visit_one(blocks[next++]);
  parallel_for(threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (size_t i = next++; i < blocks.size(); i = next++) visit_one(blocks[i]);
  });
}

// Where our kernels do not run, the host reads the ends and calls PyTorch's products. A graph does
// so at each replay. An expert without rows has one empty block.
void for_each_block(Op& op, const ExpertOperands& operands, int64_t most_rows, VisitBlock visit) {
  const auto run = [operands, most_rows, visit, name = op.name()] {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    const at::NoGradGuard no_grad;
    const TorchCall call(name, operands.experts.ends);
    std::vector<Group> blocks;
    int64_t expert = 0, begin = 0;
    for (const int64_t end : call.read(operands.experts.ends)) {
      const int64_t size = end - begin, count = std::max<int64_t>(size - 1, 0) / most_rows + 1;
      for (int64_t i = 0; i < count; ++i)
        blocks.push_back({expert, begin + size * i / count, begin + size * (i + 1) / count});
      ++expert;
      begin = end;
    }
    if (call.on_host()) {
      if (trace::active()) operands.trace(name, call.stream());
      Turn turn(call.stream());
      if (!turn) turn.await();
      visit_on_host(operands.twins(), std::move(blocks), visit);
    } else {
      for (const Group& block : blocks) visit(operands, block);
    }
    if (begin == operands.experts.rows()) return;
    const bool forward = operands.y.defined();
    (forward ? operands.y : operands.to.rows).slice(0, begin).zero_();
    if (!forward) operands.to.prob_parts.slice(1, begin).zero_();
    if (forward && operands.hidden.defined()) operands.hidden.slice(0, begin).zero_();
  };
  if (graph_of(op.stream()) == nullptr) return run();
  run_at_replay(op.stream(), op.name(), run);
}

// Its gradient, if one is given. The tensors are npu's or the CPU's.
Tensor expert_swiglu(const Tensor& hidden, const Tensor& grad = {}) {
  const Tensor x = hidden.contiguous();
  const int64_t rows = x.size(0), width = x.size(1) / 2;
  const Tensor out = x.new_empty({rows, grad.defined() ? 2 * width : width});
  const ops::SwiGlu kernel{.rows = rows,
                           .width = width,
                           .dtype = to_dtype(x.scalar_type()),
                           .x = x.const_data_ptr(),
                           .dy = grad.defined() ? grad.const_data_ptr() : nullptr,
                           .out = out.mutable_data_ptr()};
  if (x.is_cpu()) {
    ops::run_on_host(kernel);
    return out;
  }
  TorchCall call("moe_experts", x);
  if (trace::active()) trace_launch(call.name(), call.stream(), {x, grad}, {out});
  call.launch(kernel);
  return out;
}

void apply_block(const ExpertOperands& operands, const Group& block) {
  if (block.size() == 0) return;
  const auto& [experts, x, hidden, y, no_grad, no_gradients] = operands;
  const Tensor first =
      hidden.defined() ? block.of(hidden) : x.new_empty({block.size(), 2 * experts.width()});
  multiply_into(first, x.index_select(0, block.of(experts.tokens)), experts.gate_up[block.index]);
  multiply_into(block.of(y), expert_swiglu(first), experts.down[block.index]);
}

// The block is all rows of an expert.
void differentiate_block(const ExpertOperands& operands, const Group& block) {
  const auto& [experts, x, hidden, no_y, grad, to] = operands;
  const int64_t expert = block.index;
  if (block.size() == 0) {
    for (const Tensor& all : {to.gate_up, to.down}) {
      if (all.defined()) all[expert].zero_();
    }
    return;
  }
  const Tensor tokens = block.of(experts.tokens), probs = block.of(experts.probs).unsqueeze(1);
  const Tensor rows_grad = grad.index_select(0, tokens);
  const Tensor activation = expert_swiglu(block.of(hidden));
  const Tensor unweighted = grad.new_empty(activation.sizes());
  multiply_into(unweighted, rows_grad, experts.down[expert].t());
  block.of(to.prob_parts[0]).copy_((unweighted.to(at::kFloat) * activation).sum(1));
  const Tensor hidden_grad = expert_swiglu(block.of(hidden), unweighted.mul_(probs));
  multiply_into(block.of(to.rows), hidden_grad, experts.gate_up[expert].t());
  if (!to.down.defined()) return;
  multiply_into(to.down[expert], activation.mul_(probs).t(), rows_grad);
  multiply_into(to.gate_up[expert], x.index_select(0, tokens).t(), hidden_grad);
}

}  // namespace

Tensor apply_experts(Op& op, const Experts& experts, const Tensor& x, const Tensor& hidden) {
  const Tensor y = x.new_empty({experts.rows(), x.size(1)});
  if (!fits_gpu(op, experts)) {
    for_each_block(op, {experts, x, hidden, y}, op.on_host() ? kHostBlockRows : INT64_MAX,
                   apply_block);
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
  if (!on_gpu) {
    return for_each_block(op, {experts, x, hidden, {}, grad, gradients}, INT64_MAX,
                          differentiate_block);
  }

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
