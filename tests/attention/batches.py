"""Batches of sequences for inference: padded, packed or paged."""

import math

import torch

from attention.reference import LARGEST, on_npu, randn, reference

SCALE = 0.25
BLOCK = 4


def operands(rows=5, keys=12, items=3, size=32, value_size=16, dtype=torch.float16):
    return [
        randn(items, 4, rows, size, dtype=dtype),
        randn(items, 2, keys, size, dtype=dtype),
        randn(items, 2, keys, value_size, dtype=dtype),
    ]


def call(op, *tensors, **options):
    return op(*map(on_npu, tensors), **{name: on_npu(value) for name, value in options.items()})


def expected_by_item(tensors, rows, keys, hidden=lambda item, r, k: None):
    """The padded output and logsumexp, where each item has its own lengths."""
    query, key, value = tensors
    out = torch.zeros(*query.shape[:3], value.shape[3], dtype=torch.float64)
    lse = torch.full((*query.shape[:3], 1), math.inf, dtype=torch.float64)
    for item, (r, k) in enumerate(zip(rows, keys, strict=True)):
        operands = query[item, :, :r], key[item, :, :k], value[item, :, :k]
        out[item, :, :r], maxima, sums = reference(*operands, SCALE, hidden(item, r, k))
        lse[item, :, :r] = torch.where(sums == LARGEST, math.inf, maxima + sums.log())
    return out, lse


def packed(padded, lengths):
    return torch.cat([x[:, :length] for x, length in zip(padded, lengths, strict=True)], 1)[None]


def paged(tensors, lengths, form="flat"):
    """A table and caches whose blocks are shuffled, with NaN wherever there is no token."""
    items, _, tokens, _ = tensors[0].shape
    table = torch.randperm(items * tokens // BLOCK).view(items, -1)
    unused = torch.arange(tokens) >= torch.tensor(lengths)[:, None]
    caches = []
    for heads in tensors:
        junk = math.nan if heads.is_floating_point() else 127
        rows = heads.transpose(1, 2).masked_fill(unused[..., None, None], junk)
        cache = rows.reshape(-1, BLOCK, *rows.shape[2:])[table.flatten().argsort()]
        forms = {
            "atb": cache,
            "flat": cache.flatten(2),
            "heads": cache.transpose(1, 2),
            "tiled": cache.unflatten(3, (-1, 16)).permute(0, 2, 3, 1, 4),
        }
        caches.append(forms[form].contiguous())
    return table.int().masked_fill(unused[:, ::BLOCK], -1), *caches
