import pytest
import torch

import torch_npu
from operators.plain import assert_near, leaves, on_npu


@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, torch.inf])
@pytest.mark.parametrize("dim", [0, -1])
def test_the_gradient_of_renorm(p, dim):
    """With zeros, ties, and slices that are short enough already."""
    (grad,), x = leaves((4, 3, 5)), torch.randint(-3, 4, (4, 3, 5)).double()
    x[0] = 0
    x[1] /= 1000
    expected = torch.autograd.grad(x.requires_grad_().renorm(p, dim, 1.5), x, grad)
    assert_near(torch_npu.npu_renorm_backward(*on_npu([grad, x]), p, dim, 1.5), expected)
