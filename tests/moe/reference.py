"""The operators' formulas in plain PyTorch on the CPU. Autograd gives their gradients."""

import torch


def places(experts):
    """Each slot's place in the stable order by expert."""
    return torch.argsort(torch.argsort(experts.flatten(), stable=True)).int()


def _rows(dst, start, count):
    rows = dst.long() - start
    return rows, (rows >= 0) & (rows < count)


def spread(tokens, dst, topk, count, start=0):
    rows, live = _rows(dst, start, count)
    out = tokens.new_zeros(count, *tokens.shape[1:])
    out[rows[live]] = tokens.repeat_interleave(topk, 0)[live]
    return out


def gather(values, dst, start=0):
    """The row of each slot, or zeros."""
    rows, live = _rows(dst, start, len(values))
    padded = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return padded[torch.where(live, rows, len(values))]


def ordered_sum(terms, dtype, initial=0):
    """Of [tokens, topk, width], in float32 and in slot order, as both engines must to the bit."""
    total = terms.new_zeros(terms.shape[0], terms.shape[2]) + initial
    for term in terms.unbind(1):
        total = total + term
    return total.to(dtype)


def combine(rows, dst, topk, weights=None, start=0):
    terms = gather(rows.float(), dst, start)
    if weights is not None:
        terms = terms * weights.float().reshape(-1, 1)
    return ordered_sum(terms.unflatten(0, (-1, topk)), rows.dtype)


def padded_tokens(routing_map, capacity):
    """The token of each row: an expert's own tokens, then the others."""
    order = torch.argsort(routing_map.T.char(), dim=1, descending=True, stable=True)
    return order[:, :capacity].flatten()


def top_k(scores, k):
    return torch.argsort(scores, dim=-1, descending=True, stable=True)[..., :k]
