// The fused LSTM and GRU cells. Each forward keeps what its backward needs in a workspace.

#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>

#include "torch/aten/host_kernels.h"
#include "torch/maybe_tensor.h"

namespace anynpu::backend {
namespace {

using at::Tensor;

Tensor plus_if_given(const Tensor& sum, const MaybeTensor& term) {
  return is_given(term) ? sum.add(*term) : sum;
}

Tensor bias_grad(const Tensor& gates_grad, bool has_bias) {
  return has_bias ? gates_grad.sum(0) : Tensor();
}

// The workspace holds the activated gates: input, forget, cell and output.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& cx, const MaybeTensor& input_bias,
                                             const MaybeTensor& hidden_bias) {
  const Tensor gates =
      plus_if_given(input_gates, input_bias).add(plus_if_given(hidden_gates, hidden_bias));
  const std::vector<Tensor> gate = gates.unsafe_chunk(4, 1);
  const Tensor cy = gate[1].sigmoid_().mul(cx).addcmul_(gate[0].sigmoid_(), gate[2].tanh_());
  return {gate[3].sigmoid_().mul(cy.tanh()), cy, gates};
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(const MaybeTensor& hy_grad,
                                                      const MaybeTensor& cy_grad, const Tensor& cx,
                                                      const Tensor& cy, const Tensor& workspace,
                                                      bool has_bias) {
  if (!is_given(hy_grad) && !is_given(cy_grad)) return {};
  const std::vector<Tensor> gate = workspace.unsafe_chunk(4, 1);
  const Tensor dh = is_given(hy_grad) ? *hy_grad : at::zeros_like(cy);
  const Tensor squashed = cy.tanh();
  const Tensor dc = plus_if_given(at::tanh_backward(dh.mul(gate[3]), squashed), cy_grad);
  const Tensor gates_grad = at::cat(
      {at::sigmoid_backward(dc.mul(gate[2]), gate[0]), at::sigmoid_backward(dc.mul(cx), gate[1]),
       at::tanh_backward(dc.mul(gate[0]), gate[2]),
       at::sigmoid_backward(dh.mul(squashed), gate[3])},
      1);
  return {gates_grad, dc.mul(gate[1]), bias_grad(gates_grad, has_bias)};
}

// The workspace holds the reset, update and new gates, hx, and the hidden part of the new gate.
std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& hx, const MaybeTensor& input_bias,
                                    const MaybeTensor& hidden_bias) {
  const std::vector<Tensor> input = plus_if_given(input_gates, input_bias).unsafe_chunk(3, 1);
  const std::vector<Tensor> hidden = plus_if_given(hidden_gates, hidden_bias).unsafe_chunk(3, 1);
  const Tensor reset = input[0].add(hidden[0]).sigmoid_();
  const Tensor update = input[1].add(hidden[1]).sigmoid_();
  const Tensor fresh = input[2].addcmul(reset, hidden[2]).tanh_();
  return {fresh.addcmul(update, hx.sub(fresh)), at::cat({reset, update, fresh, hx, hidden[2]}, 1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& hy_grad,
                                                                     const Tensor& workspace,
                                                                     bool has_bias) {
  const std::vector<Tensor> saved = workspace.unsafe_chunk(5, 1);
  const Tensor& reset = saved[0];
  const Tensor& update = saved[1];
  const Tensor& fresh = saved[2];
  const Tensor hx_grad = hy_grad.mul(update);
  const Tensor fresh_grad = at::tanh_backward(hy_grad.sub(hx_grad), fresh);
  const Tensor update_grad = at::sigmoid_backward(hy_grad.mul(saved[3].sub(fresh)), update);
  const Tensor reset_grad = at::sigmoid_backward(fresh_grad.mul(saved[4]), reset);
  const Tensor input_grad = at::cat({reset_grad, update_grad, fresh_grad}, 1);
  const Tensor hidden_grad = at::cat({reset_grad, update_grad, fresh_grad.mul(reset)}, 1);
  return {input_grad, hidden_grad, hx_grad, bias_grad(input_grad, has_bias),
          bias_grad(hidden_grad, has_bias)};
}

}  // namespace

void register_host_rnn_cells(torch::Library& aten) {
  register_on_npu(aten, "_thnn_fused_lstm_cell", &lstm_cell);
  register_on_npu(aten, "_thnn_fused_lstm_cell_backward_impl", &lstm_cell_backward);
  register_on_npu(aten, "_thnn_fused_gru_cell", &gru_cell);
  register_on_npu(aten, "_thnn_fused_gru_cell_backward", &gru_cell_backward);
}

}  // namespace anynpu::backend
