"""What the layers and functions of this package share."""

import warnings

import torch
from torch import Tensor


def warn_deprecated(name: str, successor: str) -> None:
    warnings.warn(
        f"torch_npu.contrib.{name} is deprecated. Use {successor} instead.",
        FutureWarning,
        stacklevel=3,
    )


def as_floats(boxes: Tensor) -> Tensor:
    return boxes if boxes.dtype in (torch.float16, torch.float32) else boxes.float()


def pair(value: int | tuple[int, int]) -> tuple[int, int]:
    first, second = (value, value) if isinstance(value, int) else value
    return first, second


def loaded_later(
    *shape: int, dtype: torch.dtype | None, device: torch.device | str | None
) -> torch.nn.Parameter:
    """A parameter of a layer for inference. Programs replace its `data`, with any dtype."""
    return torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device), requires_grad=False)
