import torch
from torch import Tensor


def statically_empty(tensor: Tensor) -> bool:
    return any(isinstance(size, int) and size == 0 for size in tensor.shape)


def given(tensor: Tensor | None, rightly_empty: bool = False) -> Tensor | None:
    """An optional input without elements counts as absent, unless the call leaves it none."""
    return None if tensor is None or (statically_empty(tensor) and not rightly_empty) else tensor


def new_indices(like: Tensor, count: int) -> Tensor:
    return like.new_empty((count,), dtype=torch.int32)
