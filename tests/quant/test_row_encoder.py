"""The kernel behind npu_quantize and the norms that quantise, at the widths of all its forms."""

import math

import pytest
import torch

import torch_npu
from operators.quantized import FLOATS, HALVES, assert_close, integers, on_npu, randn, scales

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*chip rule"),
    pytest.mark.parametrize(("rows", "width"), [(70, 24), (5, 203), (3, 4096), (2, 9000)]),
]


def normalized(x1, x2, gamma, beta):
    total = x1.double() + x2.double()
    return total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gamma + beta


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("whole", [torch.int8, torch.uint8, torch.int32, torch.bfloat16])
def test_given_scales(rows, width, dtype, whole):
    x, scale = randn(rows, width, dtype=dtype), scales(width, size=0.02)
    x[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    zero = (integers(width, bits=5) + 16).to(whole)
    y = on_npu(torch_npu.npu_quantize, x, scale, zero, torch.qint8, -1)
    assert y[0, :3].tolist() == [0, 127, -128]
    assert_close(y, (x.double() / scale + zero).nan_to_num(), torch.int8)


@pytest.mark.parametrize("dtype", HALVES)
def test_norms(rows, width, dtype):
    x1, x2 = randn(2, rows, width, dtype=dtype)
    gamma, beta, smooth = randn(3, width, dtype=dtype)
    scale, zero = scales(width, size=0.03), integers(width, bits=4, dtype=torch.int32)
    exact = normalized(x1, x2, gamma, beta)

    y1, y2, total = on_npu(torch_npu.npu_add_rms_norm_quant, x1, x2, gamma, scale, zero, beta)
    assert_close(y1, exact / scale + zero, torch.int8)
    assert torch.equal(total, x1 + x2)
    assert not y2.any()

    y1, y2, total, scale1, scale2 = on_npu(
        torch_npu.npu_add_rms_norm_dynamic_quant, x1, x2, gamma, beta=beta, smooth_scale1=smooth
    )
    row_scales = (exact * smooth).abs().amax(-1) / 127
    assert_close(scale1, row_scales, torch.float32)
    assert_close(y1, exact * smooth / row_scales[:, None], torch.int8)
    assert torch.equal(total, x1 + x2)
    assert y2.item() == scale2.item() == 0
