"""Dropout under the name of a form that is faster on some chips."""

from torch import nn


class DropoutWithByteMask(nn.Dropout):
    def __init__(self, p: float = 0.5, inplace: bool = False, max_seed: int = 2**10 - 1) -> None:
        """Ascend does not use `max_seed` either."""
        super().__init__(p, inplace)
