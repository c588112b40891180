// The gates lie in PyTorch's order: input, forget, candidate (which Ascend calls j) and output.

#include <ATen/TensorOperators.h>

#include <ATen/ops/where.h>

#include <array>

#include "torch/npu_ops/core/record.h"
#include "torch/npu_ops/recurrent/layer.h"

namespace anynpu::backend::recurrent {
namespace {

// In float32. A step of an item that is not `live` keeps its states, and gives zeros.
struct Lstm {
  Tensor input, w_ih, w_hh, h0, c0, live;
  bool reversed = false;

  int64_t time_of(int64_t step) const { return reversed ? input.size(0) - 1 - step : step; }
};

// Of all steps.
struct LstmValues {
  Tensor y, h, c, i, j, f, o, tanhc;
};

struct LstmGrads {
  Tensor input, w_ih, w_hh, bias, h0, c0;
};

LstmValues run_lstm(const Lstm& layer, const Tensor& bias) {
  const Tensor gates = layer.input.matmul(layer.w_ih);
  if (bias.defined()) gates.add_(bias);
  const Tensors gate = gates.chunk(4, 2);
  LstmValues all{.i = gate[0], .j = gate[2], .f = gate[1], .o = gate[3]};
  for (Tensor* one : {&all.h, &all.c, &all.tanhc}) *one = gates.new_empty(all.i.sizes());
  Tensor h = layer.h0, c = layer.c0;
  for (int64_t step = 0; step < gates.size(0); ++step) {
    const int64_t t = layer.time_of(step);
    gates[t].addmm_(h, layer.w_hh);
    const Tensor new_c = all.f[t].sigmoid_().mul(c).addcmul_(all.i[t].sigmoid_(), all.j[t].tanh_());
    const Tensor new_h = all.o[t].sigmoid_().mul(all.tanhc[t].copy_(new_c).tanh_());
    h = all.h[t].copy_(layer.live.defined() ? at::where(layer.live[t], new_h, h) : new_h);
    c = all.c[t].copy_(layer.live.defined() ? at::where(layer.live[t], new_c, c) : new_c);
  }
  all.y = layer.live.defined() ? at::where(layer.live, all.h, 0) : all.h;
  return all;
}

// Of `grads`, only y, h and c count, and each may be undefined.
LstmGrads run_lstm_backward(const Lstm& layer, const LstmValues& all, const LstmValues& grads) {
  // The slopes of c by the first three gates, and of h by the last, then become their gradients.
  const Tensor gates =
      at::cat({all.j * all.i * (1 - all.i),
               states_before(layer.c0, all.c, layer.reversed) * all.f * (1 - all.f),
               all.i * (1 - all.j.square()), all.tanhc * all.o * (1 - all.o)},
              2);
  const Tensor h_by_c = all.o * (1 - all.tanhc.square());
  Tensor dh = layer.h0.new_zeros(layer.h0.sizes()), dc = dh.clone();
  for (int64_t step = gates.size(0) - 1; step >= 0; --step) {
    const int64_t t = layer.time_of(step);
    if (grads.h.defined()) dh.add_(grads.h[t]);
    if (grads.c.defined()) dc.add_(grads.c[t]);
    const Tensor new_h = grads.y.defined() ? dh.add(grads.y[t]) : dh;
    const Tensor new_c = dc.addcmul(new_h, h_by_c[t]);
    const Tensor dgates = gates[t].mul_(at::cat({new_c, new_c, new_c, new_h}, 1));
    if (layer.live.defined()) {
      const Tensor idle = layer.live[t].logical_not();
      dh = at::where(idle, dh, 0)
               .addmm_(dgates.masked_fill_(idle.repeat({1, 4}), 0), layer.w_hh.t());
      dc = at::where(idle, dc, new_c.mul(all.f[t]));
    } else {
      dh = dgates.mm(layer.w_hh.t());
      dc = new_c.mul(all.f[t]);
    }
  }
  return {gates.matmul(layer.w_ih.t()),
          weight_grad(layer.input, gates),
          weight_grad(states_before(layer.h0, all.h, layer.reversed), gates),
          gates.flatten(0, 1).sum(0),
          dh,
          dc};
}

// The arguments of the operators that take a sequence, and both weights in one tensor.
struct LstmArguments {
  LstmArguments(Op& op, std::string_view h_name, std::string_view c_name)
      : input(op.tensor("input")),
        weight(op.tensor("weight")),
        bias(op.tensor("bias")),
        h0(op.tensor(h_name)),
        c0(op.tensor(c_name)) {
    op.check_rank(weight, 2);
    steps = check_sequence(op, input, weight.shape[1] / 4);
    op.check_tensor(weight, kFloats, {{input.shape[2] + steps[2], 4 * steps[2]}});
    op.check_tensor(bias, kFloats, {{4 * steps[2]}});
    check_first_state(op, h0, steps);
    check_first_state(op, c0, steps);
  }

  Lstm layer(const Tensor& live, bool reversed) const {
    const Tensor both = wide(weight);
    return {wide(input),
            both.slice(0, 0, input.shape[2]),
            both.slice(0, input.shape[2]),
            wide_state(h0),
            wide_state(c0),
            live,
            reversed};
  }

  Arg input, weight, bias, h0, c0;
  Shape steps;
};

void lstm(Op& op, Out y, Out h, Out c, Out i, Out j, Out f, Out o, Out tanhc) {
  const LstmArguments given(op, "h", "c");
  check_one_layer(op);
  const bool masks = op.arguments()["flag_seq"].toBool();
  const Arg mask = op.tensor("seq_mask");
  if (masks) {
    op.unsupported("seq_mask", mask.dtype == kInt32, "in int32");
    op.check_tensor(mask, kFloats, {given.steps});
  }
  for (Output* one : {&y, &h, &c, &i, &j, &f, &o, &tanhc}) {
    Op::result(*one, given.input.dtype, given.steps);
  }
  if (op.traces()) return;
  const LstmValues all =
      run_lstm(given.layer(masks ? mask->ne(0) : Tensor(), op.arguments()["direction"].toBool()),
               wide(given.bias));
  std::tie(y, h, c, i, j, f, o, tanhc) =
      std::tie(all.y, all.h, all.c, all.i, all.j, all.f, all.o, all.tanhc);
}

// The arguments of these names, which may be absent. The cell's states lack the axis of the steps.
LstmValues check_values(Op& op, std::array<std::string_view, 8> names, const Shape& steps) {
  std::array<Tensor, 8> found;
  for (size_t n = 0; n < names.size(); ++n) {
    const Arg one = op.tensor(names.at(n));
    const bool is_state = (n == 1 || n == 2) && op.name() == "npu_lstm_cell_backward";
    op.check_optional(one, kFloats, {is_state ? steps.from(1) : steps});
    if (one.present() && !op.traces()) found.at(n) = wide(one).reshape(plain(steps));
  }
  return {found[0], found[1], found[2], found[3], found[4], found[5], found[6], found[7]};
}

LstmValues check_saved(Op& op, const Shape& steps) {
  return check_values(op, {"y_output", "h_output", "c_output", "i", "j", "f", "o", "tanhc"}, steps);
}

void lstm_grad(Op& op, Out dx, Out dweight, Out dbias, Out dh, Out dc) {
  const LstmArguments given(op, "hx", "cx");
  const Arg mask = op.tensor("seq_mask");
  op.check_optional(mask, kFloats, {given.steps});
  const LstmValues all = check_saved(op, given.steps),
                   grads = check_values(op, {"grady", "gradh", "gradc"}, given.steps);
  Op::result(dx, given.input.dtype, given.input.shape);
  Op::result(dweight, given.weight.dtype, given.weight.shape);
  Op::result(dbias, given.bias.dtype, given.bias.shape);
  Op::result(dh, given.h0.dtype, given.h0.shape);
  Op::result(dc, given.c0.dtype, given.c0.shape);
  if (op.traces()) return;

  const bool reversed = op.arguments()["flag_direction"].toOptional<bool>().value_or(false);
  const LstmGrads found =
      run_lstm_backward(given.layer(mask.present() ? mask->ne(0) : Tensor(), reversed), all, grads);
  dweight = at::cat({found.w_ih, found.w_hh});
  std::tie(dx, dbias, dh, dc) = std::tie(found.input, found.bias, found.h0, found.c0);
}

struct CellArguments {
  explicit CellArguments(Op& op)
      : input(op.tensor("input")),
        w_ih(op.tensor("w_ih")),
        w_hh(op.tensor("w_hh")),
        h0(op.tensor("h")),
        c0(op.tensor("c")) {
    op.check_tensor(input, kFloats);
    op.check_rank(input, 2);
    op.check_rank(w_hh, 2);
    op.check(w_hh.shape[0] > 0, "w_hh must not be empty");
    steps = {1, input.shape[0], w_hh.shape[0]};
    op.check_tensor(w_hh, kFloats, {{steps[2], 4 * steps[2]}});
    op.check_tensor(w_ih, kFloats, {{input.shape[1], 4 * steps[2]}});
    op.check_tensor(h0, kFloats, {steps.from(1)});
    op.check_tensor(c0, kFloats, {steps.from(1)});
  }

  Lstm layer() const {
    return {wide(input).unsqueeze(0), wide(w_ih), wide(w_hh), wide(h0), wide(c0)};
  }

  Arg input, w_ih, w_hh, h0, c0;
  Shape steps;
};

void lstm_cell(Op& op, Out y, Out h, Out c, Out i, Out j, Out f, Out o, Out tanhc) {
  const CellArguments given(op);
  const Arg b_ih = op.tensor("b_ih"), b_hh = op.tensor("b_hh");
  op.check(b_ih.present() == b_hh.present(), "b_ih and b_hh must be given together");
  for (const Arg* bias : {&b_ih, &b_hh}) op.check_optional(*bias, kFloats, {{4 * given.steps[2]}});
  for (Output* one : {&y, &i, &j, &f, &o, &tanhc}) Op::result(*one, given.input.dtype, given.steps);
  for (Output* one : {&h, &c}) Op::result(*one, given.input.dtype, given.steps.from(1));
  if (op.traces()) return;
  const LstmValues all = run_lstm(given.layer(), b_ih.present() ? wide(b_ih) + *b_hh : Tensor());
  std::tie(y, h, c, i, j, f, o, tanhc) =
      std::tie(all.y, all.h, all.c, all.i, all.j, all.f, all.o, all.tanhc);
}

void lstm_cell_grad(Op& op, Out dx, Out dw_ih, Out dw_hh, Out db_ih, Out db_hh, Out dh, Out dc) {
  const CellArguments given(op);
  const LstmValues all = check_saved(op, given.steps),
                   grads = check_values(op, {"grady", "gradh", "gradc"}, given.steps);
  Op::result(dx, given.input.dtype, given.input.shape);
  Op::result(dw_ih, given.w_ih.dtype, given.w_ih.shape);
  Op::result(dw_hh, given.w_hh.dtype, given.w_hh.shape);
  for (Output* one : {&db_ih, &db_hh}) Op::result(*one, given.input.dtype, {4 * given.steps[2]});
  Op::result(dh, given.h0.dtype, given.h0.shape);
  Op::result(dc, given.c0.dtype, given.c0.shape);
  if (op.traces()) return;
  const LstmGrads found = run_lstm_backward(given.layer(), all, grads);
  std::tie(dx, dw_ih, dw_hh, db_ih, db_hh, dh, dc) =
      std::tie(found.input, found.w_ih, found.w_hh, found.bias, found.bias, found.h0, found.c0);
}

constexpr const char* kLstmSignature =
    "Tensor weight, Tensor bias, Tensor seq_mask, Tensor h, Tensor c, bool has_biases, int "
    "num_layers, float dropout, bool train, bool bidirectional, bool batch_first, bool flag_seq, "
    "bool direction) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)";
constexpr const char* kLstmGradArguments =
    "(Tensor? grady, Tensor? gradh, Tensor? gradc, Tensor input, Tensor weight, Tensor bias, "
    "Tensor hx, Tensor cx, Tensor y_output, Tensor h_output, Tensor c_output, Tensor i, Tensor j, "
    "Tensor f, Tensor o, Tensor tanhc";

const Operator kLstmGrad({
    .schema = {"npu_lstm_backward", kLstmGradArguments,
               ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)"},
    .summary = "The gradients of `input`, `weight`, `bias`, `h` and `c`, for a call without a mask "
               "that runs forward.",
    .examples = "half(2, n, 1), None, None, half(2, n, 2), half(3, 4), half(4), half(1, n, 1), "
                "half(1, n, 1), *half(8, 2, n, 1)",
    .body = lstm_grad,
});

// Upstream's form has no room for the mask or the direction.
const Operator kAnyLstmGrad(kLstmGrad,
                            {"anynpu::_lstm_backward", kLstmGradArguments,
                             ", Tensor? seq_mask, bool flag_direction) -> (Tensor, Tensor, Tensor, "
                             "Tensor, Tensor)"},
                            "half(2, n, 1), None, None, half(2, n, 2), half(3, 4), half(4), "
                            "half(n, 1), half(n, 1), *half(8, 2, n, 1), None, True");

const Operator kLstmCellGrad({
    .schema = "npu_lstm_cell_backward(Tensor? grady, Tensor? gradh, Tensor? gradc, Tensor input, "
              "Tensor w_ih, Tensor w_hh, Tensor h, Tensor c, Tensor y_output, Tensor h_output, "
              "Tensor c_output, Tensor i, Tensor j, Tensor f, Tensor o, Tensor tanhc) -> (Tensor, "
              "Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    .summary = "The gradients of `input`, `w_ih`, `w_hh`, `b_ih`, `b_hh`, `h` and `c`.",
    .examples = "None, half(n, 1), None, half(n, 2), half(2, 4), half(1, 4), *half(2, n, 1), "
                "half(1, n, 1), *half(2, n, 1), *half(5, 1, n, 1)",
    .body = lstm_cell_grad,
});

Tensors lstm_gradients(const Saved& s) {
  return kAnyLstmGrad({s.grad(0), s.grad(1), s.grad(2), s["input"], s["weight"], s["bias"], s["h"],
                       s["c"], s.result(1), s.result(1), s.result(2), s.result(3), s.result(4),
                       s.result(5), s.result(6), s.result(7),
                       s["flag_seq"].toBool() ? s["seq_mask"] : c10::IValue(), s["direction"]});
}

Tensors lstm_cell_gradients(const Saved& s) {
  return kLstmCellGrad({s.grad(0), s.grad(1), s.grad(2), s["input"], s["w_ih"], s["w_hh"], s["h"],
                        s["c"], s.result(0), s.result(1), s.result(2), s.result(3), s.result(4),
                        s.result(5), s.result(6), s.result(7)});
}

}  // namespace

const Operator kLstm({
    .schema = {"npu_lstm(Tensor input, ", kLstmSignature},
    .summary =
        "One layer over `[steps, batch, features]`, with `weight = cat([w_ih, w_hh], 1).T`. "
        "For each step it returns y, h, c, the gates i, j, f and o, and `tanh(c)`. With "
        "`direction` it runs from the last step. With `flag_seq`, a zero in `seq_mask` keeps "
        "the states, and makes y zero. As upstream, it adds `bias` whatever `has_biases` says.",
    .examples =
        "half(2, n, 2), half(3, 4), half(4), half(1), half(1, n, 1), half(1, n, 1), True, 1, "
        "0.0, True, False, False, False, False",
    .body = lstm,
    .hints = "has_biases train",
    .gradient = {.inputs = "input weight bias h c",
                 .results = "0 1 2",
                 .saves = "input weight bias h c seq_mask 1 2 3 4 5 6 7",
                 .formula = lstm_gradients},
});

const Operator kLstmCell({
    .schema = "npu_lstm_cell(Tensor input, Tensor w_ih, Tensor w_hh, Tensor h, Tensor c, Tensor? "
              "b_ih=None, Tensor? b_hh=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, "
              "Tensor, Tensor)",
    .summary = "One step of `npu_lstm`, with the transposes of PyTorch's weights. The new h and c "
               "lack the axis of the steps.",
    .examples = "half(n, 2), half(2, 4), half(1, 4), half(n, 1), half(n, 1)",
    .body = lstm_cell,
    .gradient = {.inputs = "input w_ih w_hh b_ih b_hh h c",
                 .results = "0 1 2",
                 .saves = "input w_ih w_hh h c 0 1 2 3 4 5 6 7",
                 .formula = lstm_cell_gradients},
});

namespace {

void packed_lstm(Op& op, Out y, Out h, Out c, Out i, Out j, Out f, Out o, Out tanhc) {
  op.check_tensor(op.tensor("batch_sizes"), kIndices, {{LstmArguments(op, "h", "c").steps[0]}});
  const auto results = kLstm.by_name([&](std::string_view name) { return op.arguments()[name]; });
  for (size_t n = 0; Output* one : {&y, &h, &c, &i, &j, &f, &o, &tanhc}) {
    *one = results[n++].toTensor();
  }
}

void packed_lstm_grad(Op& op, Out dx, Out dweight, Out dbias, Out dh, Out dc) {
  const LstmArguments given(op, "init_h", "init_c");
  const Arg sizes = op.tensor("batch_sizes");
  op.check_tensor(sizes, kIndices, {{given.steps[0]}});
  const Tensor counts = sizes->new_ones_symint({op.sym(given.steps[1]), 1}).cumsum(0);
  const Tensor live = counts.le(sizes->reshape({-1, 1, 1})).to(given.input->options());
  const Arguments& a = op.arguments();
  const Tensors found = kAnyLstmGrad(
      {a["grady_opt"], a["gradh_opt"], a["gradc_opt"], a["input"], a["weight"], a["bias"],
       a["init_h"], a["init_c"], a["y"], a["h"], a["c"], a["i"], a["j"], a["f"], a["o"], a["tanhc"],
       live.expand_symint(op.sym(given.steps)), a["flag_direction"]});
  for (size_t n = 0; Output* one : {&dx, &dweight, &dbias, &dh, &dc}) *one = found[n++];
}

}  // namespace

const Operator kPackedLstm({
    .schema = {"npu_lstm_data(Tensor input, Tensor batch_sizes, ", kLstmSignature},
    .summary = "`npu_lstm` for a padded batch of sequences, which `seq_mask` must describe.",
    .examples = "half(2, n, 2), data(cpu([3, 1])), half(3, 4), half(4), "
                "full(2, n, 1).floor(), "
                "half(1, n, 1), half(1, n, 1), True, 1, 0.0, True, False, False, True, True",
    .body = packed_lstm,
    .form = Form::kComposite,
    .on_cpu = "batch_sizes",
    .hints = "has_biases train",
});

const Operator kPackedLstmGrad({
    .schema =
        "npu_lstm_data_backward(Tensor? grady_opt, Tensor? gradh_opt, Tensor? gradc_opt, "
        "Tensor input, Tensor batch_sizes, Tensor weight, Tensor bias, Tensor init_h, Tensor "
        "init_c, Tensor y, Tensor h, Tensor c, Tensor i, Tensor j, Tensor f, Tensor o, Tensor "
        "tanhc, bool flag_direction) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    .summary = "As `npu_lstm_backward`, where step `t` has the first `batch_sizes[t]` items.",
    .examples = "half(2, n, 1), None, None, half(2, n, 2), data(cpu([3, 1])), half(3, 4), half(4), "
                "half(1, n, 1), half(1, n, 1), *half(8, 2, n, 1), False",
    .body = packed_lstm_grad,
    .form = Form::kComposite,
    .on_cpu = "batch_sizes",
});

}  // namespace anynpu::backend::recurrent
