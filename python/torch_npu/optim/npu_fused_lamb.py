from typing import Any

import torch
from torch import Tensor

from torch_npu.optim import _steps
from torch_npu.optim.npu_fused_adam import _defaults
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = ["NpuFusedLamb"]

_LONGEST_WEIGHT = 10


class NpuFusedLamb(NpuFusedOptimizerBase):
    """LAMB (You et al., 2020) without bias correction.

    Each parameter's step is scaled to its own length, which counts up to 10, unless `adam` is set.
    With `use_global_grad_norm`, all gradients together are first clipped to a length of 1.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        super().__init__(params, _defaults(lr, betas, eps, weight_decay))
        self.adam = adam
        self.use_global_grad_norm = use_global_grad_norm

    def __getstate__(self) -> dict[str, Any]:
        options = {"adam": self.adam, "use_global_grad_norm": self.use_global_grad_norm}
        return super().__getstate__() | options

    def _begin_step(self, members: list[Any]) -> None:
        if self.use_global_grad_norm and members:
            grads = [param.grad for param in members]
            self.global_grad_norm: Tensor = torch.linalg.vector_norm(_steps.norms(grads))

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        _steps.count_step(self.state, params)
        grads = _steps.gradients(group, params)
        if self.use_global_grad_norm:
            grads = torch._foreach_mul(grads, self.global_grad_norm.clamp(min=1).reciprocal())
        steps = _steps.uncorrected_adam(
            self.state, params, grads, group["betas"], group["eps"], group["weight_decay"]
        )
        if not self.adam:
            weights, lengths = _steps.norms(params).clamp_(max=_LONGEST_WEIGHT), _steps.norms(steps)
            ratios = torch.where((weights == 0) | (lengths == 0), 1, weights / lengths)
            torch._foreach_mul_(steps, ratios.unbind())
        torch._foreach_add_(params, steps, alpha=-float(group["lr"]))
