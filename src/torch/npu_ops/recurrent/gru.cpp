// The gates lie in PyTorch's order: reset, update and new.

#include <ATen/TensorOperators.h>

#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/recurrent/layer.h"

namespace anynpu::backend::recurrent {
namespace {

struct GruArguments {
  explicit GruArguments(Op& op)
      : input(op.tensor("input")),
        h0(op.tensor("hx")),
        w_ih(op.tensor("weight_input")),
        w_hh(op.tensor("weight_hidden")),
        b_ih(op.tensor("bias_input")),
        b_hh(op.tensor("bias_hidden")) {
    op.check_rank(w_hh, 2);
    steps = check_sequence(op, input, w_hh.shape[0]);
    op.check_tensor(w_hh, kFloats, {{steps[2], 3 * steps[2]}});
    op.check_tensor(w_ih, kFloats, {{input.shape[2], 3 * steps[2]}});
    op.check_tensor(b_ih, kFloats, {{3 * steps[2]}});
    op.check_tensor(b_hh, kFloats, {{3 * steps[2]}});
    check_first_state(op, h0, steps);
  }

  Arg input, h0, w_ih, w_hh, b_ih, b_hh;
  Shape steps;
};

void gru(Op& op, Out y, Out h, Out update, Out reset, Out fresh, Out hidden_new) {
  const GruArguments given(op);
  check_one_layer(op);
  for (Output* one : {&y, &h, &update, &reset, &fresh, &hidden_new}) {
    Op::result(*one, given.b_ih.dtype, given.steps);
  }
  if (op.traces()) return;

  const Tensors gate = wide(given.input).matmul(wide(given.w_ih)).add_(*given.b_ih).chunk(3, 2);
  std::tie(reset, update, fresh) = std::tie(gate[0], gate[1], gate[2]);
  y = h.value = gate[0].new_empty(plain(given.steps));
  hidden_new = gate[0].new_empty(plain(given.steps));
  const Tensor w_hh = wide(given.w_hh), b_hh = wide(given.b_hh);
  Tensor state = wide_state(given.h0);
  for (int64_t t = 0; t < given.steps[0]; ++t) {
    const Tensors hidden = b_hh.addmm(state, w_hh).chunk(3, 1);
    const Tensor r = gate[0][t].add_(hidden[0]).sigmoid_(),
                 z = gate[1][t].add_(hidden[1]).sigmoid_();
    const Tensor n = gate[2][t].addcmul_(r, (*hidden_new)[t].copy_(hidden[2])).tanh_();
    state = (*h)[t].copy_(n.lerp(state, z));
  }
}

void gru_grad(Op& op, Out dw_ih, Out dw_hh, Out dx, Out db_ih, Out db_hh, Out dh0) {
  const GruArguments given(op);
  const auto of_steps = [&](std::string_view name) {
    const Arg one = op.tensor(name);
    op.check_optional(one, kFloats, {given.steps});
    return op.traces() ? Tensor() : wide(one);
  };
  of_steps("y_output");
  const Tensor dy = of_steps("grady"), dh = of_steps("gradh"), h = of_steps("h_output"),
               z = of_steps("output_updata"), r = of_steps("output_reset"),
               n = of_steps("output_new"), hidden_new = of_steps("hidden_new");
  const DType dtype = given.input.dtype;
  Op::result(dw_ih, dtype, given.w_ih.shape);
  Op::result(dw_hh, dtype, given.w_hh.shape);
  Op::result(dx, dtype, given.input.shape);
  Op::result(db_ih, dtype, given.b_ih.shape);
  Op::result(db_hh, dtype, given.b_hh.shape);
  Op::result(dh0, dtype, given.h0.shape);
  if (op.traces()) return;

  // The slopes of h by each gate's two sums, which then become their gradients.
  const Tensor before = states_before(wide_state(given.h0), h, /*reversed=*/false);
  const Tensor by_new = (1 - z) * (1 - n.square()), by_reset = by_new * hidden_new * r * (1 - r),
               by_update = (before - n) * z * (1 - z);
  const Tensor of_input = at::cat({by_reset, by_update, by_new}, 2),
               of_hidden = at::cat({by_reset, by_update, by_new * r}, 2);
  const Tensor w_hh = wide(given.w_hh).t();
  Tensor dstate = h.new_zeros(plain(given.steps.from(1)));
  for (int64_t t = given.steps[0] - 1; t >= 0; --t) {
    if (dy.defined()) dstate.add_(dy[t]);
    if (dh.defined()) dstate.add_(dh[t]);
    const Tensor thrice = dstate.repeat({1, 3});
    of_input[t].mul_(thrice);
    dstate.mul_(z[t]).addmm_(of_hidden[t].mul_(thrice), w_hh);
  }
  dw_ih = weight_grad(wide(given.input), of_input);
  dw_hh = weight_grad(before, of_hidden);
  dx = of_input.matmul(wide(given.w_ih).t());
  db_ih = of_input.flatten(0, 1).sum(0);
  db_hh = of_hidden.flatten(0, 1).sum(0);
  dh0 = dstate;
}

const Operator kGruGrad({
    .schema = "npu_gru_backward(Tensor? grady, Tensor? gradh, Tensor input, Tensor weight_input, "
              "Tensor weight_hidden, Tensor bias_input, Tensor bias_hidden, Tensor seq_length, "
              "Tensor hx, Tensor y_output, Tensor h_output, Tensor output_updata, Tensor "
              "output_reset, Tensor output_new, Tensor hidden_new) -> (Tensor, Tensor, Tensor, "
              "Tensor, Tensor, Tensor)",
    .summary = "The gradients of the two weights, `input`, the two biases and `hx`.",
    .examples = "half(2, n, 1), None, half(2, n, 2), half(2, 3), half(1, 3), half(3), half(3), "
                "data(ints(1, 1)), half(n, 1), *half(6, 2, n, 1)",
    .body = gru_grad,
    .hints = "seq_length",
});

Tensors gru_gradients(const Saved& s) {
  return kGruGrad({s.grad(0), s.grad(1), s["input"], s["weight_input"], s["weight_hidden"],
                   s["bias_input"], s["bias_hidden"], s["seq_length"], s["hx"], s.result(1),
                   s.result(1), s.result(2), s.result(3), s.result(4), s.result(5)});
}

}  // namespace

const Operator kGru({
    .schema =
        "npu_gru(Tensor input, Tensor hx, Tensor weight_input, Tensor weight_hidden, Tensor "
        "bias_input, Tensor bias_hidden, Tensor seq_length, bool has_biases, int num_layers, "
        "float dropout, bool train, bool bidirectional, bool batch_first) -> (Tensor, Tensor, "
        "Tensor, Tensor, Tensor, Tensor)",
    .summary = "One layer over `[steps, batch, features]`, with the transposes of PyTorch's "
               "weights. For each step it returns y, h, the update, reset and new gates, and the "
               "hidden state's share of the last, in the dtype of `bias_input`. As upstream, it "
               "runs every step and adds the biases, whatever `seq_length` and `has_biases` say.",
    .examples = "half(2, n, 2), half(n, 1), half(2, 3), half(1, 3), half(3), half(3), "
                "data(ints(1, 1)), True, 1, 0.0, True, False, False",
    .body = gru,
    .hints = "seq_length has_biases train",
    .gradient = {.inputs = "weight_input weight_hidden input bias_input bias_hidden hx",
                 .results = "0 1",
                 .saves = "input hx weight_input weight_hidden bias_input bias_hidden seq_length 1 "
                          "2 3 4 5",
                 .formula = gru_gradients},
    .deprecated = "torch.nn.GRU",
});

}  // namespace anynpu::backend::recurrent
