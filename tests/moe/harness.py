import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

FLOATS = [torch.float32, torch.float16, torch.bfloat16]

floats = st.sampled_from(FLOATS)
seeds = st.integers(0, 2**16)
# Around the sizes of vectors, blocks and tiles.
widths = st.sampled_from([1, 3, 8, 31, 32, 33, 64, 100, 256, 257, 520, 1024, 1031, 2056])


def to_npu(values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().npu(), values)


def check(function, args, expected, kwargs=None, inexact=()):
    """Compares a call on npu with CPU results: exactly, except for the `inexact` positions."""
    args, kwargs = to_npu((args, kwargs or {}))
    expected = expected if isinstance(expected, tuple) else (expected,)
    # The results will reuse this memory, which shows up what the operator leaves unwritten.
    litter = [torch.full_like(one, 77, device="npu") for one in expected if one is not None]
    del litter
    results = function(*args, **kwargs)
    results = results if isinstance(results, tuple) else (results,)
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if wanted is None:
            assert result is None
        else:
            assert_agree(result, wanted, exact=position not in inexact)


def assert_agree(result, expected, exact=False):
    """If not exact, to a rounding of the largest value."""
    assert result.device.type == "npu"
    error = 0
    if not exact and expected.numel() > 0:
        error = max(torch.finfo(expected.dtype).eps, 1e-5) * max(expected.abs().max().item(), 1)
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=error, equal_nan=True)


def check_gradients(function, formula, *inputs):
    """Both take the inputs and return a tuple of differentiable results."""
    ours = [tensor.npu().requires_grad_() for tensor in inputs]
    theirs = [tensor.float().clone().requires_grad_() for tensor in inputs]
    results, expected = function(*ours), formula(*theirs)
    grads = [torch.randn(result.shape).to(result.dtype) for result in results]
    torch.autograd.backward(results, to_npu(grads))
    torch.autograd.backward(expected, [grad.float() for grad in grads])
    for result, wanted in zip(results, expected, strict=True):
        assert_agree(result.detach(), wanted.detach().to(result.dtype))
    for mine, other in zip(ours, theirs, strict=True):
        assert_agree(mine.grad, other.grad.to(mine.dtype))


def random_experts(tokens, topk, experts):
    """Distinct for each token."""
    return torch.rand(tokens, experts).argsort(1)[:, :topk].int().contiguous()


def with_drops(dst):
    """Marks a quarter of the indices as dropped."""
    return torch.where(torch.rand(dst.shape) < 0.25, -1, dst)
