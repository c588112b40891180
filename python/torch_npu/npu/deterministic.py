"""Deterministic algorithms, for a whole run or a stretch of a model."""

from typing import Any

import torch

from torch_npu import _warnings


class _Switch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, on: bool) -> torch.Tensor:
        ctx.on = on
        torch.use_deterministic_algorithms(on)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        torch.use_deterministic_algorithms(not ctx.on)
        return grads[0], None


def enable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """The identity. Determinism is on after it in the forward pass, and off in the backward."""
    switched: torch.Tensor = _Switch.apply(tensor, True)
    return switched


def disable_deterministic_with_backward(tensor: torch.Tensor) -> torch.Tensor:
    """The identity. Determinism is off after it in the forward pass, and on in the backward."""
    switched: torch.Tensor = _Switch.apply(tensor, False)
    return switched


def set_deterministic_level(level: int) -> None:
    _warnings.warn("set_deterministic_level sets torch.use_deterministic_algorithms(level >= 1).")
    torch.use_deterministic_algorithms(level >= 1)
