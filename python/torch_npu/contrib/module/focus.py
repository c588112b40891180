"""The first layer of YOLOv5."""

import torch
from torch import Tensor, nn


def autopad(k: int | tuple[int, int], p: int | None = None) -> int | tuple[int, int]:
    """`p`, or else the padding that keeps an image's size."""
    if p is not None:
        return p
    return k // 2 if isinstance(k, int) else (k[0] // 2, k[1] // 2)


def fast_slice(x: Tensor) -> list[Tensor]:
    """The four images of every second row and column."""
    return [x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]


class Conv(nn.Module):
    """A convolution, a batch norm and, with `act`, ReLU."""

    def __init__(
        self,
        c1: int,
        c2: int,
        k: int = 1,
        s: int = 1,
        p: int | None = None,
        g: int = 1,
        act: bool = True,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c1, c2, k, s, autopad(k, p), groups=g, bias=False)
        self.bn = nn.BatchNorm2d(c2)
        self.act = nn.ReLU() if act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.act(self.bn(self.conv(x)))
        return y


class Focus(nn.Module):
    """Halves an image's sides, at four times the channels, before a `Conv`."""

    def __init__(
        self,
        c1: int,
        c2: int,
        k: int = 1,
        s: int = 1,
        p: int | None = None,
        g: int = 1,
        act: bool = True,
    ) -> None:
        super().__init__()
        self.conv = Conv(4 * c1, c2, k, s, p, g, act)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv(torch.cat(fast_slice(x), 1))
        return y
