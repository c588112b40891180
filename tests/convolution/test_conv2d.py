import pytest
import torch

import torch_npu
from operators.quantized import assert_close, randn


@pytest.mark.parametrize("options", [([1, 1], [0, 0], [1, 1], 1), ([2, 1], [1, 2], [1, 2], 2)])
def test_conv2d_and_its_gradients(options):
    inputs = randn(2, 4, 9, 8), randn(6, 4 // options[-1], 3, 2), randn(6)
    ours = [x.npu().requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    y, expected = torch_npu.npu_conv2d(*ours, *options), torch.conv2d(*exact, *options)
    grad = randn(*expected.shape)
    actual = y, *torch.autograd.grad(y, ours, grad.npu())
    wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
    for result, reference in zip(actual, wanted, strict=True):
        # A GPU may convolve in TF32.
        assert_close(result.detach().cpu(), reference.detach(), torch.float32, 1000)
