"""Hyper-connections against autograd of their formulas."""

import pytest
import torch
from torch.nn.functional import rms_norm

import torch_npu
from operators.quantized import assert_close, check_gradients, on_npu, randn

F16 = torch.float16


def before_layer(x, phi, alpha, bias, gamma=None):
    rows = rms_norm(x.flatten(-2), [64], None if gamma is None else gamma.flatten(), 0.1)
    sizes = [4, 4, 16][: len(alpha)]
    logits = rows @ phi.T * alpha.repeat_interleave(torch.tensor(sizes)) + bias
    pre, post, *rest = logits.split(sizes, -1)
    mixed = ((pre.sigmoid() + 0.05)[..., None] * x).sum(-2)
    return mixed, 2 * post.sigmoid(), *(one.unflatten(-1, (4, 4)) for one in rest)


def pre(x, phi, alpha, bias, gamma=None, **options):
    options = {"gamma": gamma, "norm_eps": 0.1, "hc_eps": 0.05, "out_flag": 1} | options
    return torch_npu.npu_mhc_pre(x, phi, alpha, bias, **options)


def inputs(tokens, columns=24, factors=3):
    x = randn(*tokens, 4, 16, dtype=F16)
    return [x, randn(columns, 64) / 8, randn(factors), randn(columns), randn(4, 16)]


@pytest.mark.parametrize(("tokens", "count", "used"), [((2, 3), 5, 3), ((5,), 4, 3), ((5,), 5, 2)])
def test_before_a_layer(tokens, count, used):
    check_gradients(
        lambda *x: pre(*x)[:used], lambda *x: before_layer(*x)[:used], inputs(tokens)[:count]
    )


def test_without_the_mixture_of_streams():
    given = inputs((5,), 8, 2)
    mixed, post, *rest = on_npu(pre, *given, out_flag=0)
    expected = before_layer(*(one.double() for one in given))
    assert_close(mixed, expected[0], F16)
    assert_close(post, expected[1], torch.float32)
    assert rest[0].tolist() == [0]
    assert rest[1:] == [None] * 3


def test_hf32_has_the_mantissa_of_float16():
    x, phi, alpha, bias, _ = inputs((5,))
    phi = phi.sign() * (1 + phi.abs())
    products = on_npu(pre, x, phi, alpha, bias, inner_precise=1)[4]
    assert_close(products, x.flatten(1).double() @ phi.half().double().T, torch.float32)


@pytest.mark.parametrize("mixes", [False, True])
def test_after_a_layer(mixes):
    def formula(x, out, post, mixture=None):
        streams = x if mixture is None else torch.einsum("bsij,bsid->bsjd", mixture, x)
        return streams + post[..., None] * out[..., None, :]

    def function(x, out, post, mixture=None):
        return torch_npu.npu_mhc_post(x, mixture, out, post)

    given = randn(2, 3, 4, 16, dtype=F16), randn(2, 3, 16, dtype=F16), randn(2, 3, 4)
    check_gradients(function, formula, [*given, *[randn(2, 3, 4, 4)] * mixes])


@pytest.mark.parametrize(("shape", "iterations"), [((2, 3, 4, 4), 20), ((5, 6, 6), 1)])
def test_sinkhorn(shape, iterations):
    def formula(x):
        y = x.softmax(-1) + 1e-3
        for axis in ([-1, -2] * iterations)[1:]:
            y = y / (y.sum(axis, keepdim=True) + 1e-3)
        return y

    def function(x):
        return torch_npu.npu_mhc_sinkhorn(x, eps=1e-3, num_iters=iterations, out_flag=1)[0]

    check_gradients(function, formula, [randn(*shape)])


def test_gradients_need_what_out_flag_keeps():
    given = [one.npu().requires_grad_() for one in inputs((5,))]
    results = pre(*given, out_flag=0)
    for result in (results[0], torch_npu.npu_mhc_sinkhorn(results[2])[0]):
        with pytest.raises(RuntimeError, match="no gradient without out_flag=1"):
            result.sum().backward()
