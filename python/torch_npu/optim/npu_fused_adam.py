from typing import Any

import torch
from torch.optim.adam import adam

from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase, _check, _check_not_negative

__all__ = ["NpuFusedAdam"]


def _defaults(
    lr: float, betas: tuple[float, float], eps: float, weight_decay: float, **others: Any
) -> dict[str, Any]:
    _check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
    _check("betas", betas, len(betas) == 2 and all(0 <= beta < 1 for beta in betas))
    return {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, **others}


def _adam(group: dict[str, Any], params: list[Any], states: Any, decoupled: bool) -> None:
    names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(group["amsgrad"])]
    batches: dict[tuple[int, bool], list[Any]] = {}
    for param in params:
        state = states[param]
        if not state:
            state.update({name: torch.zeros_like(param) for name in names}, step=0)
        # The fused kernel works in float32, and would hide that a small eps vanishes in float16.
        fused = all(
            one.dtype == torch.float32 and one.shape == param.shape and one.is_contiguous()
            for one in (param, param.grad, *(state[name] for name in names))
        )
        batches.setdefault((int(state["step"]), fused), []).append(param)
    for (done, fused), batch in batches.items():
        moments = [[states[param][name] for param in batch] for name in names]
        on = batch[0].device if fused else "cpu"
        adam(
            batch,
            [param.grad for param in batch],
            moments[0],
            moments[1],
            moments[2] if group["amsgrad"] else [],
            list(torch.full((len(batch),), done, dtype=torch.float32, device=on).unbind()),
            foreach=not fused,
            fused=fused,
            decoupled_weight_decay=decoupled,
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group.get("maximize", False),
        )
        for param in batch:
            states[param]["step"] = done + 1


class NpuFusedAdam(NpuFusedOptimizerBase):
    """`torch.optim.Adam` with Ascend's interface."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, _defaults(lr, betas, eps, weight_decay, amsgrad=amsgrad))

    def _update(self, group: dict[str, Any], params: list[Any]) -> None:
        _adam(group, params, self.state, group.get("decoupled_weight_decay", False))
