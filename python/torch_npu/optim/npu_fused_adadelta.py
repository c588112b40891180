from typing import Any

import torch

from torch_npu.optim import _steps
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase, _check, _check_not_negative

__all__ = ["NpuFusedAdadelta"]


class NpuFusedAdadelta(NpuFusedOptimizerBase):
    """`torch.optim.Adadelta` with Ascend's interface."""

    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        _check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        _check("rho", rho, 0 <= rho <= 1)
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay})

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        _steps.count_step(self.state, params)
        grads = _steps.gradients(group, params, group["weight_decay"])
        squares = _steps.buffers(self.state, params, "square_avg")
        moves = _steps.buffers(self.state, params, "acc_delta")
        _steps.follow_squares(squares, grads, group["rho"])
        deltas, roots = (torch._foreach_add(one, group["eps"]) for one in (moves, squares))
        torch._foreach_sqrt_(deltas + roots)
        torch._foreach_div_(deltas, roots)
        torch._foreach_mul_(deltas, grads)
        _steps.follow_squares(moves, deltas, group["rho"])
        torch._foreach_add_(params, deltas, alpha=-float(group["lr"]))
