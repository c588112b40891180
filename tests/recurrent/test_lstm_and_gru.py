"""The LSTM and the GRU, against PyTorch's."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import torch_npu
from operators.plain import assert_follows, assert_near, leaves, on_npu, weights_like

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")

STEPS, BATCH, FEATURES, HIDDEN = 4, 3, 2, 5
ONE_LAYER = True, 1, 0.0, True, False, False
STATE = 1, BATCH, HIDDEN


def lstm_inputs():
    return leaves(
        (STEPS, BATCH, FEATURES), (FEATURES + HIDDEN, 4 * HIDDEN), 4 * HIDDEN, STATE, STATE
    )


def plain_lstm(lengths, reverse):
    """The reverse direction is the second half of a bidirectional layer."""

    def formula(x, weight, bias, h, c):
        packed = pack_padded_sequence(x, lengths)
        weights = [*weight.T.split([FEATURES, HIDDEN], 1), bias, 0 * bias] * 2
        states = h.repeat(2, 1, 1), c.repeat(2, 1, 1)
        y, h, c = torch.lstm(*packed[:2], states, weights, True, 1, 0.0, True, True)
        y = pad_packed_sequence(PackedSequence(y, packed.batch_sizes))[0]
        return y.chunk(2, 2)[reverse], h[int(reverse)], c[int(reverse)]

    return formula


def at_step(grads, step):
    """Those of the last states, as gradients of the states of all steps."""
    whole = torch.zeros(len(grads), STEPS, BATCH, HIDDEN)
    whole[:, step] = torch.stack(grads)
    return on_npu(whole).unbind()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_lstm(packed, reverse):
    inputs, lengths = lstm_inputs(), torch.tensor([4, 2, 1] if packed else [STEPS] * BATCH)
    live = torch.arange(STEPS)[:, None] < lengths
    mask, sizes = live[..., None].expand(-1, -1, HIDDEN).half().npu(), live.sum(1)
    formula, last = plain_lstm(lengths, reverse), 0 if reverse else -1

    def results(x, weight, bias, h, c):
        rest = weight, bias, mask, h, c, *ONE_LAYER, packed, reverse
        return torch_npu.npu_lstm_data(x, sizes, *rest) if packed else torch_npu.npu_lstm(x, *rest)

    def final(*tensors):
        y, h, c, *_ = results(*tensors)
        return y, h[last], c[last]

    assert_follows(final, formula, inputs)
    expected, (x, *rest) = formula(*inputs), on_npu(inputs)
    weights = weights_like(expected)
    grads, saved = (on_npu(weights[0]), *at_step(weights[1:], last)), results(x, *rest)
    if packed or reverse:
        found = torch_npu.npu_lstm_data_backward(*grads, x, sizes, *rest, *saved, reverse)
    else:
        found = torch_npu.npu_lstm_backward(*grads, x, *rest, *saved)
    assert_near(found, torch.autograd.grad(expected, inputs, weights))


def test_lstm_cell():
    gates = 4 * HIDDEN
    inputs = leaves(
        (BATCH, FEATURES), (FEATURES, gates), (HIDDEN, gates), *[STATE[1:]] * 2, gates, gates
    )

    def formula(x, w_ih, w_hh, h, c, b_ih, b_hh):
        return torch.lstm_cell(x, (h, c), w_ih.T, w_hh.T, b_ih, b_hh)

    assert_follows(lambda *tensors: torch_npu.npu_lstm_cell(*tensors)[1:3], formula, inputs)
    x, w_ih, w_hh, h, c, b_ih, b_hh = inputs
    saved, expected = torch_npu.npu_lstm_cell(*on_npu(inputs)), formula(*inputs)
    i, f, j, o = (x @ w_ih + h @ w_hh + b_ih + b_hh)[None].chunk(4, 2)
    assert_near(
        saved[3:], (i.sigmoid(), j.tanh(), f.sigmoid(), o.sigmoid(), expected[1].tanh()[None])
    )
    weights = weights_like(expected)
    assert_near(
        torch_npu.npu_lstm_cell_backward(None, *on_npu(weights + inputs[:5]), *saved),
        torch.autograd.grad(expected, (x, w_ih, w_hh, b_ih, b_hh, h, c), weights),
    )


def test_gru():
    gates, unused = 3 * HIDDEN, torch.zeros(()).npu()
    inputs = leaves(
        (STEPS, BATCH, FEATURES), STATE, (FEATURES, gates), (HIDDEN, gates), gates, gates
    )

    def formula(x, h, w_ih, w_hh, b_ih, b_hh):
        return [torch.gru(x, h, [w_ih.T, w_hh.T, b_ih, b_hh], *ONE_LAYER)[0]] * 2

    assert_follows(
        lambda *tensors: torch_npu.npu_gru(*tensors, unused, *ONE_LAYER)[:2], formula, inputs
    )
    expected, (x, h, *rest) = formula(*inputs), on_npu(inputs)
    weights, saved = weights_like(expected), torch_npu.npu_gru(x, h, *rest, unused, *ONE_LAYER)
    assert_near(
        torch_npu.npu_gru_backward(*on_npu(weights), x, *rest, unused, h, *saved),
        torch.autograd.grad(expected, [inputs[i] for i in (2, 3, 0, 4, 5, 1)], weights),
    )


def test_an_option_that_ascend_ignores_raises():
    x, weight, bias, h, c = on_npu(lstm_inputs())
    with pytest.raises(RuntimeError, match="batch_first has no effect"):
        torch_npu.npu_lstm(x, weight, bias, x, h, c, *ONE_LAYER[:-1], True, False, False)
