import functools

import pytest
import torch

import torch_npu
from operators.quantized import (
    FLOATS,
    assert_close,
    check_with_gradient,
    on_npu,
    randn,
)

softmax = functools.partial(on_npu, torch_npu.npu_scaled_masked_softmax)
X, MASK = torch.ones(32, 32), torch.zeros(32, 32, dtype=torch.bool)


@pytest.mark.filterwarnings("ignore:.*masked-softmax-shape")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("triangle", [False, True])
def test_scaled_masked_softmax(dtype, triangle):
    x, mask = randn(2, 3, 32, 64, dtype=dtype), torch.rand(2, 1, 32, 64) < 0.3
    mask[0, 0, 5] = True
    hidden = torch.arange(64) > torch.arange(32)[:, None] if triangle else mask
    grad, expected = check_with_gradient(
        lambda x: torch_npu.npu_scaled_masked_softmax(x, mask.npu(), 0.7, triangle),
        lambda x: torch.where(hidden, -10000, x * 0.7).softmax(-1),
        x,
        roundings=1,
    )
    y = softmax(x, mask, 0.7, triangle)
    by_name = on_npu(torch_npu.npu_scaled_masked_softmax_backward, grad, y, mask, 0.7, triangle)
    assert_close(by_name, expected, dtype, roundings=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_npu.npu_scaled_masked_softmax(X, MASK), "x must be on the npu device"),
        (lambda: softmax(X, X), "mask must be bool"),
        (lambda: softmax(X, MASK[:5]), "mask must broadcast"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_limits_warn():
    with pytest.warns(UserWarning, match="masked-softmax-shape"):
        torch_npu.npu_scaled_masked_softmax(X[:5].npu(), MASK[:5].npu())
