import pytest
import torch
from torch.nn.functional import gelu

import torch_npu
from operators.quantized import HALVES, assert_close, on_npu, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*only on the 950")

STEPS = {
    "": lambda y, x3: y,
    "add": torch.add,
    "mul": torch.mul,
    "gelu_erf": lambda y, x3: gelu(y),
    "gelu_tanh": lambda y, x3: gelu(y, approximate="tanh"),
}


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("step", STEPS)
def test_fused_matmul(step, dtype):
    x1, x2 = randn(2, 1, 5, 16, dtype=dtype) / 4, randn(3, 16, 7, dtype=dtype)
    x3 = randn(2, 3, 5, 7, dtype=dtype) if step in ("add", "mul") else None
    bias = randn(7, dtype=dtype) if step in ("", "add") else None
    y = on_npu(torch_npu.npu_fused_matmul, x1, x2, bias=bias, x3=x3, fused_op_type=step)
    exact = x1.double() @ x2.double() + (0 if bias is None else bias)
    assert_close(y, STEPS[step](exact, x3), dtype, 2)


def test_a_bias_before_an_activation_is_refused():
    x = randn(4, 4).npu()
    with pytest.raises(RuntimeError, match="bias is not supported"):
        torch_npu.npu_fused_matmul(x, x, bias=x[0], fused_op_type="gelu_erf")
