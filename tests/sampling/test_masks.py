"""Dropout by masks that the caller holds."""

import numpy as np
import pytest
import torch

import torch_npu
from operators.plain import assert_follows, assert_near, leaves, on_npu, weights_like

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


def bits_of(mask):
    return torch.from_numpy(np.unpackbits(mask.cpu().numpy(), bitorder="little")).double()


@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_a_new_mask_keeps_its_share_and_follows_the_seed(p):
    def draw():
        return torch_npu.npu_dropout_gen_mask([100, 101], p, dtype=torch.half, device="npu:1")

    torch.manual_seed(3)
    mask, later = draw(), draw()
    assert (mask.shape, mask.dtype, mask.device.index) == ((1264,), torch.uint8, 1)
    assert bits_of(mask).mean() == pytest.approx(1 - p, abs=0.02)
    torch.manual_seed(3)
    assert torch.equal(draw(), mask) and torch.equal(later, mask) == (p in (0, 1))


def test_applying_a_mask():
    (x,), mask = leaves((5, 7)), torch_npu.npu_dropout_gen_mask([200], 0.25)
    factors = bits_of(mask)[:35].view(5, 7) / 0.75
    assert_follows(lambda x: torch_npu.npu_dropout_do_mask(x, mask, 0.25)[0], factors.mul, [x])
    y, mask = torch_npu._npu_dropout(on_npu(x), 0.25)
    assert_near(torch_npu.npu_dropout_backward(on_npu(x), mask, 0.25), y.cpu())
    assert torch.equal(torch_npu.npu_dropout_do_mask(y, mask, 0.25)[1], mask)


@pytest.mark.parametrize("compiled", [False, True])
def test_each_call_and_each_replay_draws_anew(compiled):
    def step(x):
        mask = torch_npu.npu_dropout_gen_mask(x.shape, 0.5, device=x.device)
        return torch_npu.npu_dropout_do_mask(x, mask, 0.5)[0]

    x = torch.ones(200).npu()
    if compiled:
        step = torch.compile(step, backend="aot_eager", fullgraph=True)
        assert not torch.equal(step(x), step(x))
        return
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        y = step(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(y, first) and set(y.tolist()) == {0, 2}


def test_dropout_with_add_softmax():
    def results(*tensors):
        torch.npu.manual_seed(1)
        return torch_npu.npu_dropout_with_add_softmax(*tensors, 0.3, 0.25, -1)

    inputs = leaves(*[(2, 3, 4, 5)] * 2)
    mask, softmax, y = results(*on_npu(inputs))
    assert mask.shape == (128,) and mask.float().mean().item() == pytest.approx(0.75, abs=0.2)

    def formula(x, bias):
        softmax = (bias + 0.3 * x).softmax(-1)
        return softmax, softmax * mask.cpu()[:120].view(x.shape) / 0.75

    assert_follows(lambda *tensors: results(*tensors)[1:], formula, inputs)
    (grad,) = weights_like(y)
    assert_near(
        torch_npu.npu_dropout_with_add_softmax_backward(on_npu(grad), mask, softmax, 0.3, 0.25, -1),
        [torch.autograd.grad(formula(*inputs)[1], inputs[0], grad), grad],
    )
