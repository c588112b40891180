from typing import Any

import torch

from torch_npu.optim import _steps
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase, _check_not_negative

__all__ = ["NpuFusedRMSprop"]


def _variances(
    group: dict[str, Any], params: list[Any], grads: Any, states: Any, first: int
) -> Any:
    """Updates the averages, of which that of the squares starts at `first`."""
    _steps.count_step(states, params)
    squares = _steps.buffers(states, params, "square_avg", first)
    _steps.follow_squares(squares, grads, group["alpha"])
    if not group.get("centered"):
        return squares
    means = _steps.buffers(states, params, "grad_avg")
    torch._foreach_lerp_(means, grads, 1 - group["alpha"])
    return torch._foreach_addcmul(squares, means, means, -1)


def _descend(
    group: dict[str, Any], params: list[Any], grads: Any, roots: Any, states: Any, early_lr: bool
) -> None:
    """With `early_lr`, the momentum holds steps that the learning rate has scaled already."""
    lr = float(group["lr"])
    if group.get("momentum", 0) > 0:
        speeds = _steps.buffers(states, params, "momentum_buffer")
        torch._foreach_mul_(speeds, group["momentum"])
        torch._foreach_addcdiv_(speeds, grads, roots, lr if early_lr else 1)
        torch._foreach_add_(params, speeds, alpha=-1 if early_lr else -lr)
    else:
        torch._foreach_addcdiv_(params, grads, roots, -lr)


class NpuFusedRMSprop(NpuFusedOptimizerBase):
    """`torch.optim.RMSprop` with Ascend's interface."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps}
        _check_not_negative(**numbers, weight_decay=weight_decay)
        super().__init__(params, numbers | {"centered": centered, "weight_decay": weight_decay})

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        grads = _steps.gradients(group, params, group["weight_decay"])
        roots = torch._foreach_sqrt(_variances(group, params, grads, self.state, first=0))
        torch._foreach_add_(roots, group["eps"])
        _descend(group, params, grads, roots, self.state, early_lr=False)
