"""Compares an operator and its gradients with a formula in float64 on the CPU."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def assert_near(actual, expected, tolerance=1e-4):
    """A GPU may convolve in TF32, which needs a wider tolerance."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(
            ours.detach().cpu().double(), theirs.detach().double(), rtol=tolerance, atol=tolerance
        )


def on_npu(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().float().npu(), values)


def leaves(*shapes):
    return [torch.randn(shape).double().requires_grad_() for shape in shapes]


def weights_like(results):
    return [torch.randn(result.shape).double() for result in tree_leaves(results)]


def assert_follows(function, formula, inputs, tolerance=1e-4):
    """Both take `inputs`, which are leaves, and give one result or several."""
    ours = [tensor.requires_grad_() for tensor in on_npu(inputs)]
    actual, expected = tree_leaves(function(*ours)), tree_leaves(formula(*inputs))
    assert_near(actual, expected, tolerance)
    weights = weights_like(expected)
    assert_near(
        torch.autograd.grad(actual, ours, on_npu(weights)),
        torch.autograd.grad(expected, inputs, weights),
        tolerance,
    )
