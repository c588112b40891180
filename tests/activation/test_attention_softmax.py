import pytest
import torch

import torch_npu
from operators.quantized import FLOATS, assert_close, on_npu, randn


@pytest.mark.parametrize("dtype", FLOATS)
def test_weights_and_their_gradient_take_the_place_of_the_scores(dtype):
    scores, values, grad = (randn(2, *s, dtype=dtype) for s in [(3, 7), (7, 4), (3, 4)])
    exact, ours = scores.double().requires_grad_(), scores.npu()
    (exact.softmax(-1) @ values.double()).backward(grad.double())
    assert torch_npu.npu_attn_softmax_(ours) is ours
    assert_close(ours.cpu(), exact.detach().softmax(-1), dtype)
    assert torch_npu.npu_attn_softmax_backward_(ours, grad.npu(), values.npu()) is ours
    assert_close(ours.cpu(), exact.grad, dtype, 3)


@pytest.mark.parametrize("masked", [False, True])
def test_windows_with_a_position_bias(masked):
    x, bias = randn(2, 3, 2, 4, 5, dtype=torch.half), randn(2, 4, 5, dtype=torch.half)
    mask = randn(3, 1, 4, 5, dtype=torch.half) if masked else None
    expected = (x.double() + bias + (mask if masked else 0)).softmax(-1)
    result = on_npu(torch_npu.npu_masked_softmax_with_rel_pos_bias, x, mask, bias)
    assert_close(result, expected, torch.half)
