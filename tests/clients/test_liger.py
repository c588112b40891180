"""Liger-Kernel's Ascend back end, whose kernels are in triton-ascend's dialect."""

import pytest
import torch
from torch.nn import functional as F

ops = pytest.importorskip("liger_kernel.ops")

ROWS, WIDTH, CLASSES = 50, 200, 333
TARGETS = torch.arange(ROWS).mul(7).remainder(CLASSES).index_fill(0, torch.tensor([3]), -100)


def rotated(q, k, angles):
    cos, sin = (torch.cat([part, part], -1)[:, None] for part in (angles.cos(), angles.sin()))
    return tuple(x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin for x in (q, k))


def liger_rotated(function, q, k, angles):
    cos, sin = (torch.cat([part, part], -1) for part in (angles.cos(), angles.sin()))
    return function(q, k, cos, sin)


ANGLES = torch.linspace(0, 9, 7 * 12).view(1, 7, 12)
X, WEIGHT = (ROWS, WIDTH), (WIDTH,)
# The shapes of the inputs, Liger's call, and the reference.
CASES = {
    "RMSNorm": (
        [X, WEIGHT],
        lambda f, x, w: f(x, w, 1e-6),
        lambda x, w: F.rms_norm(x, WEIGHT, w, 1e-6),
    ),
    "LayerNorm": (
        [X, WEIGHT, WEIGHT],
        lambda f, x, w, b: f(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, WEIGHT, w, b),
    ),
    "SiLUMul": ([X, X], lambda f, a, b: f(a, b), lambda a, b: F.silu(a) * b),
    "GELUMul": ([X, X], lambda f, a, b: f(a, b), lambda a, b: F.gelu(a, approximate="tanh") * b),
    "Softmax": ([X], lambda f, x: f(x), lambda x: x.softmax(-1)),
    "Rope": (
        [(2, 6, 7, 24), (2, 3, 7, 24)],
        lambda f, q, k: liger_rotated(f, q, k, ANGLES.to(q)),
        lambda q, k: rotated(q, k, ANGLES.to(q)),
    ),
    "CrossEntropy": (
        [(ROWS, CLASSES)],
        lambda f, x: f(x, TARGETS.npu(), None)[0],
        lambda x: F.cross_entropy(x, TARGETS),
    ),
    "FusedLinearCrossEntropy": (
        [X, (CLASSES, WIDTH)],
        lambda f, x, w: f(x / 8, w, TARGETS.npu())[0],
        lambda x, w: F.cross_entropy(x / 8 @ w.T, TARGETS),
    ),
}


def both_passes(function, inputs):
    leaves = [x.requires_grad_() for x in inputs]
    results = function(*(x.clone() for x in leaves))  # Liger may overwrite its inputs.
    results = results if isinstance(results, tuple) else (results,)
    kept = [y.detach().cpu().double() for y in results]
    weights = [torch.arange(y.numel()).add(1).cos().view(y.shape).to(y) for y in results]
    return kept + [g.cpu().double() for g in torch.autograd.grad(results, leaves, weights)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", CASES)
def test_both_passes_are_right(name, dtype, tolerance):
    shapes, call, reference = CASES[name]
    function = getattr(ops, f"Liger{name}Function")
    assert "_ascend" in function.__module__
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    actual = both_passes(lambda *x: call(function.apply, *x), [x.npu() for x in inputs])
    expected = both_passes(reference, [x.double() for x in inputs])
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
