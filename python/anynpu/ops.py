"""Operators that torch_npu lacks: a whole layer of experts, and CANN's permutations by rank.

In the permutations, `sorted_indices` gives each (token, choice) pair its row in the order of all
experts. `range` is the part `(start, end)` of those rows that this rank holds. Without it each acts
as its plain counterpart in `torch_npu`. A result that depends on an absent argument is None.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

import torch_npu  # noqa: F401  (registers the operators)

__all__ = [
    "moe_experts",
    "moe_token_permute_with_ep",
    "moe_token_permute_with_ep_grad",
    "moe_token_unpermute_with_ep",
    "moe_token_unpermute_with_ep_grad",
]

_ops = torch.ops.anynpu
_Gradients = tuple[Tensor, Tensor | None]
_Permuted = tuple[Tensor, Tensor, Tensor | None]


def moe_experts(
    x: Tensor, expert_ids: Tensor, probs: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """For each token, the sum of `prob * swiglu(x @ gate_up[id]) @ down[id]` over its choices.

    `x` is [tokens, hidden], `expert_ids` and `probs` are [tokens, topk], `gate_up` is
    [experts, hidden, 2 * width], with the gate first, and `down` is [experts, width, hidden].
    """
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (x, probs, gate_up, down))
    return cast(Tensor, _ops._moe_experts(x, expert_ids, probs, gate_up, down, None, 0, trains)[0])


def moe_token_permute_with_ep(
    tokens: Tensor,
    indices: Tensor,
    probs: Tensor | None = None,
    range: Sequence[int] | None = None,
    num_out_tokens: int | None = None,
    padded_mode: bool = False,
) -> _Permuted:
    """Sorts tokens by expert. Returns this rank's rows, all sorted indices and its rows' probs.

    `probs` go only with a range, and `num_out_tokens` only without one.
    """
    op = _ops.moe_token_permute_with_ep.default
    return cast(_Permuted, op(tokens, indices, probs, range, num_out_tokens, padded_mode))


def moe_token_permute_with_ep_grad(
    permuted_tokens_grad: Tensor,
    sorted_indices: Tensor,
    permuted_probs_grad: Tensor | None = None,
    num_topk: int = 1,
    range: Sequence[int] | None = None,
    padded_mode: bool = False,
) -> _Gradients:
    """The gradients of `tokens` and `probs`, from those of this rank's rows."""
    op = _ops.moe_token_permute_with_ep_grad.default
    grads = op(
        permuted_tokens_grad, sorted_indices, permuted_probs_grad, num_topk, range, padded_mode
    )
    return cast(_Gradients, grads)


def moe_token_unpermute_with_ep(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    num_topk: int = 1,
    range: Sequence[int] | None = None,
    padded_mode: bool = False,
) -> Tensor:
    """This rank's part of each token's weighted sum. `probs` is the whole [tokens, num_topk]."""
    op = _ops.moe_token_unpermute_with_ep.default
    return cast(Tensor, op(permuted_tokens, sorted_indices, probs, num_topk, range, padded_mode))


def moe_token_unpermute_with_ep_grad(
    tokens_grad: Tensor,
    sorted_indices: Tensor,
    permuted_tokens: Tensor | None = None,
    probs: Tensor | None = None,
    num_topk: int = 1,
    range: Sequence[int] | None = None,
    padded_mode: bool = False,
) -> _Gradients:
    """The gradients of this rank's rows and of `probs`, which needs `permuted_tokens`."""
    op = _ops.moe_token_unpermute_with_ep_grad.default
    grads = op(tokens_grad, sorted_indices, permuted_tokens, probs, num_topk, range, padded_mode)
    return cast(_Gradients, grads)
