from typing import Any

import torch

from torch_npu.optim import _steps
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase, _check_not_negative
from torch_npu.optim.npu_fused_rmsprop import _descend, _variances

__all__ = ["NpuFusedRMSpropTF"]


class NpuFusedRMSpropTF(NpuFusedOptimizerBase):
    """RMSprop as in TensorFlow: the average of squares starts at 1, and `eps` is under the root.

    A decoupled decay is not scaled by the learning rate.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps}
        _check_not_negative(**numbers, weight_decay=weight_decay)
        flags = {"decoupled_decay": decoupled_decay, "lr_in_momentum": lr_in_momentum}
        super().__init__(
            params, numbers | {"centered": centered, "weight_decay": weight_decay} | flags
        )

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        decay, decoupled = group["weight_decay"], group.get("decoupled_decay")
        if decoupled and decay != 0:
            torch._foreach_mul_(params, 1 - decay)
        grads = _steps.gradients(group, params, 0 if decoupled else decay)
        variances = _variances(group, params, grads, self.state, first=1)
        roots = torch._foreach_add(variances, group["eps"])
        torch._foreach_sqrt_(roots)
        _descend(group, params, grads, roots, self.state, group.get("lr_in_momentum", False))
