from typing import Any

import torch
from torch.optim.optimizer import required

from torch_npu.optim import _steps
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase, _check, _check_not_negative

__all__ = ["NpuFusedSGD"]


class NpuFusedSGD(NpuFusedOptimizerBase):
    """`torch.optim.SGD` with Ascend's interface."""

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        _check("lr", lr, lr is required or lr >= 0)
        _check_not_negative(momentum=momentum, weight_decay=weight_decay)
        _check(
            "(momentum, dampening) for Nesterov, which needs momentum and no dampening",
            (momentum, dampening),
            not nesterov or (momentum > 0 and dampening == 0),
        )
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "nesterov": nesterov})

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        # Not PyTorch's foreach form, which writes to the gradients under Nesterov.
        steps = _steps.gradients(group, params, group["weight_decay"])
        if (momentum := group["momentum"]) != 0:
            buffers, going = [self.state[param].get("momentum_buffer") for param in params], []
            for index, param in enumerate(params):
                if buffers[index] is None:
                    buffers[index] = self.state[param]["momentum_buffer"] = steps[index].clone()
                else:
                    going.append(index)
            if going:
                old, new = ([tensors[index] for index in going] for tensors in (buffers, steps))
                torch._foreach_mul_(old, momentum)
                torch._foreach_add_(old, new, alpha=1 - group["dampening"])
            nesterov = group["nesterov"]
            steps = torch._foreach_add(steps, buffers, alpha=momentum) if nesterov else buffers
        torch._foreach_add_(params, steps, alpha=-float(group["lr"]))
