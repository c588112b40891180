import numpy as np
import pytest
import torch

import torch_npu
from operators.quantized import FLOATS, assert_close, on_npu, randn


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("nesterov", [None, True])
def test_apply_adam(dtype, nesterov):
    var, m, grad = randn(3, 5, 7, dtype=dtype)
    v = torch.rand(5, 7).to(dtype)
    out = var.npu().requires_grad_(), m.npu(), v.npu()
    torch_npu.npu_apply_adam(
        0.8**3, 0.5**3, 0.1, 0.8, 0.5, 0.01, grad.npu(), False, nesterov, out=out
    )
    g = grad.double()
    m, v = 0.8 * m.double() + 0.2 * g, 0.5 * v.double() + 0.5 * g * g
    rate = 0.1 * (1 - 0.5**3) ** 0.5 / (1 - 0.8**3)
    var = var.double() - rate * (0.8 * m + 0.2 * g if nesterov else m) / (v.sqrt() + 0.01)
    for result, exact in zip(out, (var, m, v), strict=True):
        assert_close(result.detach().cpu(), exact, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("count", "rows"), [(17, 1), (27, 2), (64, 4)])
def test_sign_bits(count, rows, dtype):
    x = randn(count, dtype=dtype)
    x[:2] = torch.tensor([0.0, -0.0])
    packed = on_npu(torch_npu.npu_sign_bits_pack, x, rows)
    expected = np.packbits(x.numpy() >= 0, bitorder="little")
    assert packed.dtype == torch.uint8 and packed.tolist() == expected.reshape(rows, -1).tolist()
    signs = torch.full((8 * len(expected),), -1, dtype=dtype)
    signs[:count][x >= 0] = 1
    unpacked = on_npu(torch_npu.npu_sign_bits_unpack, packed.flatten(), rows, dtype)
    torch.testing.assert_close(unpacked, signs.view(rows, -1), rtol=0, atol=0)
