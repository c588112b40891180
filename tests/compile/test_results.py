"""Compiled code has the results that differ on Ascend, as eager code does."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from support import large_on_host


def program(x):
    flat = (x.mT * 2).view(-1)
    written = x + 1
    written.transpose(0, 1).mul_(3)
    image = x.permute(0, 3, 1, 2)
    heads = x.transpose(1, 2)
    return (
        flat + written.view(-1),
        F.gelu(image),
        image.sin().as_strided([5], [3]),
        F.interpolate(image, scale_factor=2.0).view(-1),
        F.max_pool2d(image, 2),
        *F.max_pool2d(image, 2, return_indices=True),
        F.scaled_dot_product_attention(heads, heads, heads),
    )


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compiled_results_are_eager_ones(backend, dynamic):
    def with_gradient(function):
        results = function(x)
        loss = sum(one.square().sum() for one in results if one.requires_grad)
        return results, torch.autograd.grad(loss, x)

    x = torch.randn(2, 4, 6, 8, device="npu", requires_grad=True)
    compiled = torch.compile(program, backend=backend, dynamic=dynamic, fullgraph=True)
    (results, gradient), expected = with_gradient(compiled), with_gradient(program)
    assert_close(results, expected[0], check_stride=True, rtol=2e-5, atol=2e-5)
    assert_close(gradient, expected[1], rtol=1e-3, atol=1e-3)


@large_on_host
def test_inference_mode_compiles_alike():
    x = torch.randn(2, 4, 6, 8, device="npu")
    with torch.inference_mode():
        results = torch.compile(program, fullgraph=True)(x)
        assert_close(results, program(x), check_stride=True, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("fallback_random", [False, pytest.param(True, marks=large_on_host)])
def test_compiled_dropout_gives_its_mask_as_bits(fallback_random):
    def dropped(x):
        return F.dropout(x, 0.5), *torch.native_dropout(x, 0.5, True)

    x = torch.ones(5, 8, device="npu", requires_grad=True)
    a, b, mask = torch.compile(dropped, options={"fallback_random": fallback_random})(x)
    assert_close(torch.ops.aten.native_dropout_backward(x, mask, 2.0), b)
    assert_close(torch.autograd.grad((a + b).sum(), x)[0], a + b)
