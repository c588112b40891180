"""Inputs, float64 formulas and comparisons for the tests of products and quantisers."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [torch.float32, *HALVES]


def to_npu(values):
    """Keeps the strides of transposed tensors."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().npu(), values)


def on_npu(op, *args, **kwargs):
    args, kwargs = to_npu((args, kwargs))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, op(*args, **kwargs))


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def scales(*shape, size=0.01, dtype=torch.float32):
    return (size * (0.5 + torch.rand(shape))).to(dtype)


def integers(*shape, bits=8, dtype=torch.int8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=dtype)


def transposed(tensor):
    """The same values, laid out column by column."""
    return tensor.mT.contiguous().mT


def pack_int4(values):
    nibbles = values.numpy().astype(np.uint8) & 15
    pairs = np.ascontiguousarray(nibbles[..., 0::2] | nibbles[..., 1::2] << 4)
    return torch.from_numpy(pairs.view("<i4"))


def truncated(scale):
    """What is left of a float32 scale once it is packed."""
    return (scale.view(torch.int32) & -(2**13)).view(torch.float32)


def fast_gelu(x):
    return x * torch.sigmoid(1.702 * x)


def assert_close(result, exact, dtype, roundings=1):
    """Floats to some roundings of the largest value. Integers are `exact` rounded and saturated,
    where a near tie may go either way."""
    assert result.dtype == dtype
    if dtype.is_floating_point:
        largest = exact.abs().max().item() if exact.numel() else 0
        error = roundings * max(torch.finfo(dtype).eps, 2e-6) * largest
    else:
        exact, error = exact.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max), 0.501
    torch.testing.assert_close(result.double(), exact, rtol=0, atol=error)


def check_with_gradient(function, formula, x, roundings):
    """Returns the gradient that was passed back, and the exact one that it gave."""
    ours, exact = x.npu().requires_grad_(), x.double().requires_grad_()
    result, expected = function(ours), formula(exact)
    grad = randn(*expected.shape, dtype=x.dtype)
    result.backward(grad.npu())
    expected.backward(grad.double())
    assert_close(result.detach().cpu(), expected.detach(), x.dtype, roundings)
    assert_close(ours.grad.cpu(), exact.grad, x.dtype, roundings)
    return grad, exact.grad


def check_gradients(function, formula, inputs, roundings=2):
    """Compares the results of both, each a tensor or a tuple, and the gradients of all inputs."""
    ours = [one.npu().requires_grad_() for one in inputs]
    exact = [one.double().requires_grad_() for one in inputs]
    results, expected = tree_leaves(function(*ours)), tree_leaves(formula(*exact))
    grads = [randn(*one.shape, dtype=one.dtype) for one in results]
    torch.autograd.backward(results, to_npu(grads))
    torch.autograd.backward(expected, [one.double() for one in grads])
    pairs = [(one.grad, other.grad) for one, other in zip(ours, exact, strict=True)]
    for actual, right in [*zip(results, expected, strict=True), *pairs]:
        coarse = roundings if actual.element_size() == 2 else 10 * roundings
        assert_close(actual.detach().cpu(), right.detach(), actual.dtype, coarse)
