"""From attention's scores to its weights."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def fuse_add_softmax_dropout(
    training: bool,
    dropout: Callable[[Tensor], Tensor],
    attn_mask: Tensor,
    attn_scores: Tensor,
    attn_head_size: float,
    p: float = 0.5,
    dim: int = -1,
) -> Tensor:
    """In training it drops with probability `p`. Otherwise it calls `dropout`."""
    weights = torch.add(attn_mask, attn_scores, alpha=1 / math.sqrt(attn_head_size)).softmax(dim)
    return torch.nn.functional.dropout(weights, p) if training else dropout(weights)
