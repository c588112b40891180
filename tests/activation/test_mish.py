import pytest
import torch

import torch_npu
from operators.plain import assert_follows, assert_near, leaves, on_npu


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_mish():
    def formula(x):
        return x * x.exp().log1p().tanh()

    x, grad = leaves((3, 5), (3, 5))
    assert_follows(torch_npu.npu_mish, formula, [x])
    assert_near(
        torch_npu.npu_mish_backward(*on_npu([grad, x])), torch.autograd.grad(formula(x), x, grad)
    )
