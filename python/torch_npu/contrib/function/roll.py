"""The shift of Swin's windows."""

from collections.abc import Sequence

from torch import Tensor


def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    return x.roll(tuple(shifts), tuple(dims))
