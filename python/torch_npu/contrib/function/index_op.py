"""Assignment through a mask."""

import torch
from torch import Tensor


def npu_fast_condition_index_put(x: Tensor, condition: Tensor, value: float) -> Tensor:
    """A copy of `x` with `value` where `condition` holds."""
    if condition.dtype != torch.bool:
        raise TypeError(f"condition must be a bool tensor, got {condition.dtype}")
    return x.masked_fill(condition, value)
