from typing import Any

from torch_npu.optim.npu_fused_adam import _adam, _defaults
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = ["NpuFusedAdamW"]


class NpuFusedAdamW(NpuFusedOptimizerBase):
    """`torch.optim.AdamW` with Ascend's interface."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, _defaults(lr, betas, eps, weight_decay, amsgrad=amsgrad))

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        _adam(group, params, self.state, decoupled=True)
