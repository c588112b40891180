"""Attention written out plainly in float64, and what the tests of its operators share."""

import math

import torch

LARGEST = torch.finfo(torch.float32).max
TOLERANCE = {torch.float32: 2e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def reference(query, key, value, scale, hidden=None, bias=None, sink=None, factors=None):
    """The output, and each row's maximum and sum, for tensors shaped [..., N, S, D]."""
    group = query.shape[-3] // key.shape[-3]
    key, value = (x.double().repeat_interleave(group, -3) for x in (key, value))
    scores = scale * query.double() @ key.mT
    if bias is not None:
        scores = scores + bias.double()
    if hidden is not None:
        scores = scores.masked_fill(hidden, -math.inf)
    last = torch.full((*scores.shape[:-1], 1), -math.inf, dtype=torch.float64)
    if sink is not None:
        last = sink.double().view(-1, 1, 1).expand_as(last)
    logits = torch.cat([scores, last], -1)

    maxima = logits.detach().amax(-1, keepdim=True).clamp_min(-LARGEST)
    weights = (logits - maxima).exp()
    sums = weights.sum(-1, keepdim=True)
    sums = torch.where(sums == 0, LARGEST, sums)
    weights = weights[..., :-1] / sums
    if factors is not None:
        weights = weights * factors
    return weights @ value, maxima, sums.detach()


def band(rows, keys, mode, before=2**31, after=2**31):
    """The keys that a sparse mode hides."""
    i, j = torch.arange(rows)[:, None], torch.arange(keys)
    if mode in (3, 4):
        i = i + keys - rows
    if mode in (2, 3):
        return j > i
    return (j < i - before) | (j > i + after)


def windows(mode, before, after, suffix="tockens"):
    """The options for a window, in the mode that has one."""
    return {f"pre_{suffix}": before, f"next_{suffix}": after} if mode == 4 else {}


def compressed():
    return torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)


def arranged(heads, layout):
    """A [B, N, S, D] tensor in a layout. Those without B take the only item."""
    axes = layout.replace("H", "ND").replace("T", "S")
    tensor = torch.einsum(f"BNSD->{axes}", heads)
    return (tensor.flatten(-2) if "H" in layout else tensor).contiguous()


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def on_npu(value):
    return value.npu() if isinstance(value, torch.Tensor) else value


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected.detach().double(), rtol=tolerance, atol=tolerance
    )
