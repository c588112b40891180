import pytest
import torch

import torch_npu
from operators.quantized import FLOATS, HALVES, assert_close, on_npu, randn


@pytest.mark.parametrize("dtype", HALVES)
def test_add_rms_norm_cast(dtype):
    (x1, x2), gamma = randn(2, 3, 5, 33, dtype=dtype), randn(33, dtype=dtype)
    total = (x1 + x2).double()
    rstd = (total.square().mean(-1, keepdim=True) + 0.1).rsqrt()
    expected = total * rstd * gamma, total * rstd * gamma, rstd, total
    results = on_npu(torch_npu.npu_add_rms_norm_cast, x1, x2, gamma, 0.1)
    for result, exact, kind in zip(results, expected, [torch.float32, dtype] * 2, strict=True):
        assert_close(result, exact, kind)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("affine", [False, True])
def test_layer_norm_eval(dtype, affine):
    x, (weight, bias) = randn(3, 5, 7, dtype=dtype), randn(2, 5, 7, dtype=dtype)
    variance, mean = torch.var_mean(x.double(), (1, 2), correction=0, keepdim=True)
    exact = (x - mean) / (variance + 0.1).sqrt()
    y = on_npu(torch_npu.npu_layer_norm_eval, x, [5, 7], *[weight, bias][: 2 * affine], eps=0.1)
    assert_close(y, exact * weight + bias if affine else exact, dtype)
