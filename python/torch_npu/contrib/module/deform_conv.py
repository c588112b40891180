"""Modulated deformable convolution (Zhu et al., arXiv 1811.11168)."""

import math

import torch
from torch import Tensor, nn

from torch_npu.contrib._shared import pair


class ModulatedDeformConv(nn.Module):
    """With `pack` it learns its offsets and mask. Without, its input is `(x, offset, mask)`.

    The channels of `offset` are a shift along y and one along x for each tap of each group.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        deformable_groups: int = 1,
        bias: bool = True,
        pack: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = pair(kernel_size), pair(stride)
        self.padding, self.dilation = pair(padding), pair(dilation)
        self.groups, self.deformable_groups, self.pack = groups, deformable_groups, pack
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        )
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        if pack:
            taps = deformable_groups * math.prod(self.kernel_size)
            self.conv_offset = nn.Conv2d(
                in_channels, 3 * taps, kernel_size, stride, padding, dilation
            )
        self.init_param()

    def init_param(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        for parameter in self.parameters():
            if parameter is not self.weight:
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor | tuple[Tensor, Tensor, Tensor]) -> Tensor:
        if self.pack != isinstance(x, Tensor):
            raise TypeError("x must be a tensor with pack=True, and otherwise (x, offset, mask)")
        if isinstance(x, Tensor):
            learned = self.conv_offset(x)
            offset, logits = learned.tensor_split([learned.size(1) // 3 * 2], 1)
            mask = logits.sigmoid()
        else:
            x, offset, mask = x
        y: Tensor = torch.ops.npu.npu_deformable_conv2d(
            x,
            self.weight,
            torch.cat([offset[:, 1::2], offset[:, ::2], mask], 1),
            self.bias,
            self.kernel_size,
            [1, 1, *self.stride],
            [side for side in self.padding for _ in range(2)],
            [1, 1, *self.dilation],
            self.groups,
            self.deformable_groups,
        )[0]
        return y


DCNv2 = ModulatedDeformConv
