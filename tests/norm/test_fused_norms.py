"""DeepNorm, group norms with an activation, and the other forms of add_rms_norm."""

import pytest
import torch
from torch.nn.functional import gelu, group_norm, layer_norm, rms_norm

import torch_npu
from operators.quantized import FLOATS, assert_close, on_npu, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule")


def check_gradients(function, formula, tensors, roundings):
    ours = [one.npu().requires_grad_() for one in tensors]
    exact = [one.double().requires_grad_() for one in tensors]
    result, expected = function(*ours), formula(*exact)
    grad = randn(*expected.shape, dtype=result.dtype)
    result.backward(grad.npu())
    expected.backward(grad.double())
    assert_close(result.detach().cpu(), expected.detach(), grad.dtype, 2)
    for one, wanted in zip(ours, exact, strict=True):
        assert_close(one.grad.cpu(), wanted.grad, one.dtype, roundings)


def check_statistics(mean, rstd, rows, dtype, epsilon):
    assert_close(mean.flatten(), rows.mean(1), dtype)
    assert_close(rstd.flatten(), (rows.var(1, correction=0) + epsilon).rsqrt(), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axes", [(33,), (3, 33)])
def test_deep_norm(axes, dtype):
    tensors = [*randn(2, 5, 3, 33, dtype=dtype), *randn(2, *axes, dtype=dtype)]
    check_gradients(
        lambda *given: torch_npu.npu_deep_norm(*given, 1.7, 0.1)[2],
        lambda x, gx, beta, gamma: layer_norm(1.7 * x + gx, axes, gamma, beta, 0.1),
        tensors,
        roundings=2,
    )
    x, gx, beta, gamma = tensors
    mean, rstd, _ = on_npu(torch_npu.npu_deep_norm, *tensors)
    assert mean.shape == (5, 3 if len(axes) == 1 else 1, 1)
    rows = (0.3 * x.double() + gx).view(-1, beta.numel())
    check_statistics(mean, rstd, rows, torch.float32, 1e-6)
    grads = on_npu(torch_npu.npu_deep_norm_backward, x, x, gx, gamma, mean, rstd)
    assert [one.dtype for one in grads] == [dtype, dtype, torch.float32, torch.float32]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(3, 12), (2, 12, 5, 7)])
def test_group_norms(shape, dtype):
    x, (weight, bias) = randn(*shape, dtype=dtype) + 1, randn(2, 12, dtype=dtype)

    def swish(x, weight, bias, scale=1.5):
        y = group_norm(x, 3, weight, bias, 0.01)
        return y * (scale * y).sigmoid()

    check_gradients(
        lambda x, *affine: torch_npu.npu_group_norm_swish(x, 3, *affine, 0.01, 1.5)[0],
        swish,
        [x, weight, bias],
        roundings=8,  # The statistics are rounded too.
    )
    for affine in [(weight, bias), (None, None)]:
        y, mean, rstd = on_npu(torch_npu.npu_group_norm_silu, x, *affine, 3, 0.01)
        wide = [one if one is None else one.double() for one in affine]
        assert_close(y, swish(x.double(), *wide, scale=1), dtype)
        check_statistics(mean, rstd, x.double().view(shape[0] * 3, -1), dtype, 0.01)

    arguments = x, x, 3, weight, bias, mean, rstd, [True, False, True]
    _, dweight, dbias = on_npu(torch_npu.npu_group_norm_swish_grad, *arguments)
    assert not dweight.any() and dbias.any()


@pytest.mark.parametrize("dtype", FLOATS)
def test_add_rms_norm_v2(dtype):
    both, gamma = randn(5, 2, 33, dtype=dtype), randn(33, dtype=dtype)
    total = both[:, 0] + both[:, 1]
    x1, x2 = both.npu().unbind(1)
    rstd, y, added = torch_npu.npu_add_rms_norm_v2_functional(x1, x2, gamma.npu(), 0.1)
    assert_close(y.cpu(), rms_norm(total.double(), [33], gamma.double(), 0.1), dtype, 2)
    assert_close(rstd.cpu(), (total.double().square().mean(1, True) + 0.1).rsqrt(), torch.float32)
    assert torch.equal(added.cpu(), total)
    assert torch.equal(torch_npu.npu_add_rms_norm_v2(x1, x2, gamma.npu(), 0.1), rstd)
    assert torch.equal(x1, y) and torch.equal(x2, added)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_mul(form, dtype):
    x = randn(3, 5, 66, dtype=dtype)
    a, b = x.double().chunk(2, -1)
    y = on_npu(torch_npu.npu_gelu_mul, x, approximate=form)
    assert_close(y, gelu(a, approximate=form) * b, dtype)
