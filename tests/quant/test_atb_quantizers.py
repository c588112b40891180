import pytest
import torch
from torch.nn.functional import rms_norm

import torch_npu
from operators.quantized import HALVES, assert_close, integers, randn, scales, to_npu


@pytest.mark.parametrize("shifted", [False, True])
def test_the_zero_point_is_added_after_rounding(shifted):
    x, scale = torch.arange(-300, 300).half().view(-1, 4), torch.tensor([2, 2, 4, 0.5]).half()
    zero, y = integers(4 * shifted), torch.zeros(x.shape, dtype=torch.int8).npu()
    torch_npu._npu_quantize_per_tensor(*to_npu([x, scale, zero]), y)
    assert_close(y.cpu(), (x.double() / scale).round() + (zero if shifted else 0), torch.int8)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_norm_to_int8(dtype):
    x, (gamma, beta) = randn(3, 2, 48, dtype=dtype), randn(2, 1, 48, dtype=dtype)
    scale, offset = scales(1, size=0.03, dtype=dtype), integers(1, bits=4)
    y = torch.zeros(x.shape, dtype=torch.int8).npu()
    torch_npu._npu_quant_rms_norm(*to_npu([x, gamma, beta, scale, offset]), y, 0.1)
    expected = (rms_norm(x.double(), [48], gamma[0].double(), 0.1) + beta) / scale + offset
    assert_close(y.cpu(), expected, torch.int8)
