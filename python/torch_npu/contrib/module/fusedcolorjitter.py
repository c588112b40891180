"""Random changes of an image's colours. Only calling it needs Pillow."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from torch_npu.contrib._shared import warn_deprecated

_Amount = float | Sequence[float]


def _range_of(name: str, amount: _Amount) -> tuple[float, float] | None:
    """None if it changes nothing."""
    centre, least, most = (0, -0.5, 0.5) if name == "hue" else (1, 0, torch.inf)
    if isinstance(amount, Sequence):
        low, high = amount
    else:
        low, high = max(centre - amount, least), centre + amount
    if not least <= low <= high <= most:
        raise ValueError(f"{name} must give a range from {least} to {most}, got {amount}")
    return None if low == high == centre else (low, high)


def _adjust(image: Any, name: str, factor: float) -> Any:
    if name != "hue":
        kind = "Color" if name == "saturation" else name.title()
        return getattr(importlib.import_module("PIL.ImageEnhance"), kind)(image).enhance(factor)
    turned = [(hue + round(factor * 255)) % 255 for hue in range(256)]
    return image.convert("HSV").point([*turned, *range(256), *range(256)]).convert(image.mode)


class FusedColorJitter(nn.Module):
    """Takes and gives a PIL image, with the arguments of torchvision's `ColorJitter`."""

    def __init__(
        self,
        brightness: _Amount = 0,
        contrast: _Amount = 0,
        saturation: _Amount = 0,
        hue: _Amount = 0,
    ) -> None:
        warn_deprecated("FusedColorJitter", "torchvision.transforms.ColorJitter")
        super().__init__()
        given = {
            "brightness": brightness,
            "contrast": contrast,
            "saturation": saturation,
            "hue": hue,
        }
        self.ranges = {name: _range_of(name, amount) for name, amount in given.items()}

    def forward(self, img: Any) -> Any:
        for name, bounds in self.ranges.items():
            if bounds is not None:
                img = _adjust(img, name, torch.empty((), device="cpu").uniform_(*bounds).item())
        return img

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={bounds}" for name, bounds in self.ranges.items())
