import math
from typing import Any

import torch
from torch import Tensor

from torch_npu.optim import _steps
from torch_npu.optim.npu_fused_adam import _defaults
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = ["NpuFusedAdamP"]


def _project(param: Any, step: Tensor, delta: float, eps: float) -> Tensor:
    """Takes the part along the weight out of `step`, if the loss seems blind to the weight's scale.

    That is asked of each channel first, and then of the whole. The answer stays on the device.
    """
    blind = torch.zeros((), dtype=torch.bool, device=param.device)
    for rows in (len(param), 1):
        weight, grad, move = (one.reshape(rows, -1).float() for one in (param, param.grad, step))
        unit = weight / (weight.norm(dim=1, keepdim=True) + eps)
        cosines = (unit * grad).sum(1).abs() / (grad.norm(dim=1) + eps)
        now = (cosines.max() < delta / math.sqrt(weight.shape[1])) & ~blind
        along = unit * (unit * move).sum(1, keepdim=True)
        step.sub_(torch.where(now, along, 0).view(step.shape))
        blind |= now
    return blind


class NpuFusedAdamP(NpuFusedOptimizerBase):
    """AdamP (Heo et al., 2021): AdamW whose steps do not lengthen a scale-invariant weight.

    Such a weight's decay is multiplied by `wd_ratio`.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        others = {"delta": delta, "wd_ratio": wd_ratio, "nesterov": nesterov}
        super().__init__(params, _defaults(lr, betas, eps, weight_decay, **others))

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        (beta1, beta2), lr = group["betas"], float(group["lr"])
        counts, grads = _steps.count_step(self.state, params), _steps.gradients(group, params)
        means, roots = _steps.moments(self.state, params, grads, beta1, beta2)
        torch._foreach_div_(roots, [math.sqrt(1 - beta2**count) for count in counts])
        torch._foreach_add_(roots, group["eps"])
        ahead = torch._foreach_lerp(means, grads, 1 - beta1) if group["nesterov"] else means
        steps = torch._foreach_div(ahead, roots)
        decay = lr * group["weight_decay"]
        for param, step in zip(params, steps, strict=True):
            share: Any = 1
            if param.dim() > 1 and param.numel() > 0:
                blind = _project(param, step, group["delta"], group["eps"])
                share = torch.where(blind, float(group["wd_ratio"]), 1.0)
            if decay > 0:
                param.mul_(1 - decay * share)
        torch._foreach_mul_(steps, [lr / (1 - beta1**count) for count in counts])
        torch._foreach_sub_(params, steps)
