"""Parts of a step that several optimizers have. Each works on lists of tensors."""

from typing import Any

import torch
from torch import Tensor


def gradients(group: dict[str, Any], params: list[Any], decay: float = 0) -> Any:
    """They may be the parameters' own, so they must not be written."""
    grads: Any = [param.grad for param in params]
    if group.get("maximize"):
        grads = torch._foreach_neg(grads)
    return torch._foreach_add(grads, params, alpha=float(decay)) if decay != 0 else grads


def buffers(states: Any, params: list[Tensor], name: str, first: float = 0) -> list[Tensor]:
    """The state of this name, which starts at `first`."""
    for param in params:
        if name not in states[param]:
            states[param][name] = torch.full_like(param, first)
    return [states[param][name] for param in params]


def count_step(states: Any, params: list[Tensor]) -> list[int]:
    """The number of this step for each parameter, from 1."""
    for param in params:
        states[param]["step"] = int(states[param].get("step", 0)) + 1
    return [states[param]["step"] for param in params]


def follow_squares(averages: list[Tensor], values: Any, keep: float) -> None:
    torch._foreach_mul_(averages, keep)
    torch._foreach_addcmul_(averages, values, values, 1 - keep)


def moments(
    states: Any, params: list[Tensor], grads: Any, beta1: float, beta2: float
) -> tuple[list[Tensor], Any]:
    """Updates Adam's two averages. Returns the first, and new tensors with the second's roots."""
    means, squares = (buffers(states, params, name) for name in ("exp_avg", "exp_avg_sq"))
    torch._foreach_lerp_(means, grads, 1 - beta1)
    follow_squares(squares, grads, beta2)
    return means, torch._foreach_sqrt(squares)


def uncorrected_adam(
    states: Any, params: list[Tensor], grads: Any, betas: Any, eps: float, decay: float
) -> Any:
    """BERT's and LAMB's direction, in new tensors: no bias is corrected, and the decay is added."""
    means, roots = moments(states, params, grads, *betas)
    torch._foreach_add_(roots, eps)
    steps = torch._foreach_div(means, roots)
    if decay != 0:
        torch._foreach_add_(steps, params, alpha=decay)
    return steps


def norms(tensors: Any) -> Tensor:
    """The length of each, in float32."""
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32))
