"""ShuffleNet's exchange between two branches (Ma et al., arXiv 1807.11164)."""

import torch
from torch import Tensor, nn


class ChannelShuffle(nn.Module):
    """Joins two tensors, and interleaves the groups of their first `in_channels` channels."""

    def __init__(self, in_channels: int, groups: int = 2, split_shuffle: bool = True) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups:
            raise ValueError(f"groups must divide the {in_channels} channels, got {groups}")
        self.in_channels, self.groups, self.split_shuffle = in_channels, groups, split_shuffle

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor | tuple[Tensor, ...]:
        joined = torch.cat([x1, x2], 1).narrow(1, 0, self.in_channels)
        shuffled = torch.unflatten(joined, 1, (self.groups, -1)).transpose(1, 2).flatten(1, 2)
        if not self.split_shuffle:
            return shuffled
        return tuple(
            half.clone(memory_format=torch.contiguous_format) for half in shuffled.chunk(2, 1)
        )
