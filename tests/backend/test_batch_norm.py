"""Batch norm in 16 bits, on planes whose sums do not fit float16."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close


def large_planes(*shape):
    """A channel's gradient adds up to about a million."""
    x = torch.randn(shape).half()
    return x, (torch.randn(shape) + x + 2).half() * (5e5 * shape[1] / x.numel())


def assert_near(actual, expected):
    assert_close(actual.cpu().double(), expected, rtol=0, atol=4e-3 * expected.abs().max().item())


@pytest.mark.parametrize("shape", [(4096, 3), (8, 3, 512), (4, 3, 32, 32), (4, 3, 4, 4, 8, 8)])
@pytest.mark.parametrize("form", ["training", "evaluation", "no weight", "transposed"])
@pytest.mark.filterwarnings("ignore:On Ascend")
def test_the_gradients_are_summed_in_float32(shape, form):
    x, grad = large_planes(*shape)
    parameters = [] if form == "no weight" else [torch.rand(3) + 0.5, torch.randn(3)]

    def gradients(move):
        leaves = [move(one).requires_grad_() for one in (x, *parameters)]
        given = leaves[0].mT.contiguous().mT if form == "transposed" else leaves[0]
        running = move(torch.zeros(3)), move(torch.ones(3))
        y = F.batch_norm(given, *running, *leaves[1:], training=form != "evaluation")
        return torch.autograd.grad(y, leaves, move(grad))

    expected = gradients(torch.Tensor.double)
    for ours, exact in zip(gradients(torch.Tensor.npu), expected, strict=True):
        assert_near(ours, exact)


@pytest.mark.parametrize("training", [True, False])
def test_float16_parameters_get_float16_gradients(training):
    layer, (x, grad) = torch.nn.BatchNorm2d(3).train(training), torch.randn(2, 4, 3, 5, 5).half()
    expected = torch.autograd.grad(layer.double()(x.double()), layer.parameters(), grad.double())
    ours = torch.autograd.grad(layer.half().npu()(x.npu()), layer.parameters(), grad.npu())
    for one, exact in zip(ours, expected, strict=True):
        assert one.dtype == torch.half
        assert_near(one, exact)


def test_the_sums_that_ranks_exchange_are_float32():
    x, grad = large_planes(4, 3, 32, 32)
    mean, invstd, weight = torch.rand(3, 3).npu()
    sums = torch.batch_norm_backward_reduce(grad.npu(), x.npu(), mean, invstd, weight, *[True] * 3)
    total = grad.double().sum((0, 2, 3))
    moment = (grad.double() * (x.double() - mean.cpu()[:, None, None])).sum((0, 2, 3))
    for ours, exact in zip(sums, (total, moment, moment * invstd.cpu(), total), strict=True):
        assert_near(ours, exact)


@pytest.mark.parametrize("counts", [4, [4.0, 4.0]])
def test_statistics_in_16_bits_are_gathered(counts):
    parts = torch.randn(2, 4, 3).double()
    variance, mean = torch.var_mean(parts, 1, correction=0)
    running = [torch.zeros(3).half().npu() for _ in range(2)]
    given = [one.half().npu() for one in (parts[0], mean, variance.rsqrt())]
    if isinstance(counts, int):
        ours = torch.batch_norm_gather_stats(*given, *running, 1, 0, counts)
    else:
        counts = torch.tensor(counts).half().npu()
        ours = torch.batch_norm_gather_stats_with_counts(*given, *running, 1, 0, counts)
    whole = parts.flatten(0, 1)
    expected = whole.mean(0), whole.var(0, correction=0).rsqrt(), whole.mean(0), whole.var(0)
    for one, exact in zip([*ours, *running], expected, strict=True):
        assert_near(one, exact)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "norm",
    [
        F.instance_norm,
        lambda x: F.group_norm(x, 1),
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.rms_norm(x, x.shape[1:], eps=1e-5),
    ],
)
def test_the_other_norms_do_not_overflow_either(norm, transposed):
    x, grad = large_planes(1, 2, 64, 64)

    def gradient(move):
        leaf = move(x).requires_grad_()
        given = leaf.mT.contiguous().mT if transposed else leaf
        return torch.autograd.grad(norm(given), leaf, move(grad))[0]

    assert_near(gradient(torch.Tensor.npu), gradient(torch.Tensor.double))
