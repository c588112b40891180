import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import required

from torch_npu.optim import _steps
from torch_npu.optim.npu_fused_optim_base import (
    _DTYPES,
    NpuFusedOptimizerBase,
    _check,
    _check_not_negative,
    _clip,
)

__all__ = ["NpuFusedBertAdam"]

# The share of the learning rate after the warm-up, by the shares of the run that each has taken.
_SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda _done, _warmup: 1,
    "warmup_cosine": lambda done, _warmup: (1 + math.cos(math.pi * done)) / 2,
    "warmup_linear": lambda done, warmup: max(1 - done, 0) / (1 - warmup),
    "warmup_poly": lambda done, _warmup: math.sqrt(max(1 - done, 0)),
}


def _learning_rate(group: dict[str, Any], steps_done: int) -> float:
    if group["t_total"] == -1:
        return float(group["lr"])
    done, warmup = steps_done / group["t_total"], group["warmup"]
    share = done / warmup if done < warmup else _SCHEDULES[group["schedule"]](done, warmup)
    return float(group["lr"] * share)


class NpuFusedBertAdam(NpuFusedOptimizerBase):
    """BERT's Adam: a decoupled weight decay, no bias correction, and a schedule of `t_total` steps.

    A positive `max_grad_norm` clips the gradients in place, those of each group and dtype together.
    """

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        _check("lr", lr, lr is required or lr >= 0)
        _check("warmup", warmup, 0 <= warmup < 1 or warmup == -1)
        _check("t_total", t_total, t_total > 0 or t_total == -1)
        _check(f"schedule (choose from {', '.join(_SCHEDULES)})", schedule, schedule in _SCHEDULES)
        _check("(b1, b2)", (b1, b2), 0 <= b1 < 1 and 0 <= b2 < 1)
        _check_not_negative(e=e)
        timing = {"lr": lr, "schedule": schedule, "warmup": warmup, "t_total": t_total}
        others = {"weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        super().__init__(params, timing | {"b1": b1, "b2": b2, "e": e} | others)
        self.max_grad_norm = max_grad_norm  # Ascend goes by this one, and not by a group's.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm}

    def _begin_step(self, members: list[Any]) -> None:
        for group in self.param_groups if self.max_grad_norm > 0 else []:
            grads = [param.grad for param in group["params"] if param.grad is not None]
            for dtype in _DTYPES:
                if chosen := [grad for grad in grads if grad.dtype == dtype and grad.numel() > 0]:
                    _clip(chosen, self.max_grad_norm, 2)

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        rates = [_learning_rate(group, step - 1) for step in _steps.count_step(self.state, params)]
        grads, betas = _steps.gradients(group, params), (group["b1"], group["b2"])
        steps = _steps.uncorrected_adam(
            self.state, params, grads, betas, group["e"], max(group["weight_decay"], 0)
        )
        torch._foreach_mul_(steps, rates)
        torch._foreach_sub_(params, steps)
