"""Formulas and comparisons for the tests of normalisation, activations and rotary embeddings."""

import torch

from operators.quantized import assert_close, to_npu

# Widths on both sides of a vector, a warp and a block, and beyond what a block keeps in registers.
WIDTHS = [1, 7, 8, 33, 128, 776, 1031, 4096, 4099, 16392]


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


def rope(x, cos, sin, mode="half"):
    groups = {"half": 1, "quarter": 2, "interleave": x.shape[-1] // 2}[mode]
    a, b = x.unflatten(-1, (groups, 2, -1)).unbind(-2)
    return x * cos + torch.stack((-b, a), -2).flatten(-3) * sin


def interleave_rope(x, cos, sin):
    return rope(torch.cat((x[..., ::2], x[..., 1::2]), -1), cos, sin)


def misaligned(tensor):
    """A contiguous npu copy that starts one element into its storage."""
    return torch.cat((tensor.new_zeros(1), tensor.flatten())).npu()[1:].view(tensor.shape)


def compare(op, formula, *inputs, dtypes=None, differentiable=1, roundings=1):
    """Compares all results, and the gradients that flow from the first `differentiable` ones."""
    ours = [tensor.requires_grad_() for tensor in to_npu(inputs)]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    results, expected = (
        out if isinstance(out, tuple) else (out,) for out in (op(*ours), formula(*exact))
    )
    dtypes = dtypes or [inputs[0].dtype] * len(expected)
    for result, wanted, dtype in zip(results, expected, dtypes, strict=True):
        assert result.is_contiguous()
        assert_close(result.detach().cpu(), wanted.detach(), dtype, roundings)
    if not differentiable:
        return

    grads = [torch.randn(result.shape).to(result.dtype) for result in results[:differentiable]]
    torch.autograd.backward(results[:differentiable], to_npu(grads))
    torch.autograd.backward(expected[:differentiable], [grad.double() for grad in grads])
    for tensor, wanted in zip(ours, exact, strict=True):
        # A gradient may be the small difference of terms near 1.
        largest = max(wanted.grad.abs().max().item(), 1) if wanted.numel() else 0
        precision = max(torch.finfo(t.dtype).eps for t in (tensor, results[0]))
        error = 2 * roundings * max(precision, 2e-6) * largest
        torch.testing.assert_close(tensor.grad.cpu().double(), wanted.grad, rtol=0, atol=error)
