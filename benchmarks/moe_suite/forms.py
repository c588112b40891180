"""Ways to compute each operator: ours, and those that PyTorch offers."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from moe_suite.cases import Cell, Inputs, route

Results = tuple[Tensor, ...]
Form = Callable[[Inputs], Results]


def ours(cell: Cell) -> Form:
    import torch_npu
    from anynpu import ops

    case = cell.case
    tokens, dtype, topk, span = case.tokens, case.dtype, case.topk, (0, route(case).rows)
    plain: dict[str, Form] = {
        "permute": lambda i: torch_npu.npu_moe_token_permute(i.tokens, i.experts),
        "permute_grad": lambda i: (
            torch_npu.npu_moe_token_permute_grad_v2(i.rows, i.dst, tokens, dtype, topk),
        ),
        "unpermute": lambda i: (torch_npu.npu_moe_token_unpermute(i.rows, i.dst, i.probs),),
        "unpermute_grad": lambda i: torch_npu.npu_moe_token_unpermute_grad(
            i.rows, i.tokens, i.dst, i.probs
        ),
    }
    with_ep: dict[str, Callable[[Inputs], tuple[Tensor | None, ...]]] = {
        "permute": lambda i: ops.moe_token_permute_with_ep(i.tokens, i.experts, None, span)[:2],
        "permute_grad": lambda i: ops.moe_token_permute_with_ep_grad(
            i.rows, i.dst, None, topk, span
        )[:1],
        "unpermute": lambda i: (
            ops.moe_token_unpermute_with_ep(i.rows, i.dst, i.probs, topk, span),
        ),
        "unpermute_grad": lambda i: ops.moe_token_unpermute_with_ep_grad(
            i.tokens, i.dst, i.rows, i.probs, topk, span
        ),
    }
    return cast(Form, with_ep[cell.op]) if case.local_experts else plain[cell.op]


def invert(order: Tensor) -> Tensor:
    numbers = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return torch.empty_like(numbers).index_put_((order,), numbers)


def sort_slots(i: Inputs) -> Tensor:
    # The ids fit a byte, which a radix sort does in one pass.
    return i.experts.flatten().byte().argsort(stable=True)


def rank_slots(i: Inputs) -> Tensor:
    """The inverse of sort_slots, by comparing all pairs."""
    slots = i.experts.numel()
    keys = i.experts.flatten() * slots + torch.arange(slots, dtype=torch.int32, device=i.dst.device)
    return (keys[:, None] > keys).sum(1, dtype=torch.int32)


def gather_tokens(i: Inputs, src: Tensor) -> Tensor:
    return i.tokens.index_select(0, src[: len(i.rows)] // i.experts.shape[1])


def scatter_slots(i: Inputs, values: Tensor, dst: Tensor) -> Tensor:
    return torch.empty_like(i.rows).index_put_((dst.view_as(i.experts),), values)


def slot_rows(i: Inputs, dst: Tensor) -> Tensor:
    if len(i.rows) == len(i.dst):
        return i.rows[dst]
    return torch.where((dst < len(i.rows))[..., None], i.rows[dst.clamp(max=len(i.rows) - 1)], 0)


def permute_by_gather(i: Inputs) -> Results:
    src = sort_slots(i)
    return gather_tokens(i, src), invert(src)


def permute_by_scatter(i: Inputs) -> Results:
    dst = invert(sort_slots(i))
    return scatter_slots(i, i.tokens[:, None], dst), dst


def permute_by_ranks(i: Inputs) -> Results:
    dst = rank_slots(i)
    if len(i.rows) == len(dst):
        return scatter_slots(i, i.tokens[:, None], dst), dst
    return gather_tokens(i, invert(dst)), dst


def sum_by_reduction(i: Inputs, weighted: bool) -> Results:
    rows = slot_rows(i, i.dst.view_as(i.experts))
    return ((rows * i.probs[..., None] if weighted else rows).sum(1),)


def sum_unrolled(i: Inputs, weighted: bool) -> Results:
    terms = [slot_rows(i, dst).float() for dst in i.dst.view_as(i.experts).unbind(1)]
    if weighted:
        terms = [term * i.probs[:, choice, None] for choice, term in enumerate(terms)]
    return (sum(terms[1:], terms[0]).to(i.rows.dtype),)


def sum_by_embedding_bag(i: Inputs, weighted: bool) -> Results:
    dst, weights, offsets = i.dst.view_as(i.experts), i.probs, None
    if len(i.rows) < len(i.dst):
        live = dst < len(i.rows)
        counts = live.sum(1, dtype=torch.int32)
        dst, weights, offsets = dst[live], weights[live], counts.cumsum(0).int() - counts
    return (
        embedding_bag(
            dst, i.rows, offsets, mode="sum", per_sample_weights=weights if weighted else None
        ),
    )


def backward_by_gather(i: Inputs) -> Results:
    src = invert(i.dst)[: len(i.rows)]
    grads = gather_tokens(i, src)
    dots = torch.zeros_like(i.probs).flatten().index_put_((src,), (grads * i.rows).sum(1))
    return grads * i.probs.flatten()[src, None], dots.view_as(i.probs)


def backward_by_scatter(i: Inputs) -> Results:
    dots = (slot_rows(i, i.dst.view_as(i.experts)) * i.tokens[:, None]).sum(2)
    return scatter_slots(i, i.tokens[:, None] * i.probs[..., None], i.dst), dots


def pytorch(cell: Cell) -> list[Form]:
    """The first suits eager mode, and is the reference. All are worth compiling."""
    whole = cell.case.local_experts is None
    if cell.op == "permute":
        if cell.case.small:
            return [permute_by_gather, permute_by_ranks]
        return [permute_by_gather, permute_by_scatter] if whole else [permute_by_gather]
    if cell.op == "unpermute_grad":
        return [backward_by_gather, backward_by_scatter] if whole else [backward_by_gather]
    weighted = cell.op == "unpermute"
    return [lambda i: sum_by_reduction(i, weighted), lambda i: sum_unrolled(i, weighted)]


def host_forms(cell: Cell) -> dict[str, Form]:
    """What may beat the eager reference on a CPU."""
    if cell.op in ("permute_grad", "unpermute"):
        return {"embedding_bag": lambda i: sum_by_embedding_bag(i, cell.op == "unpermute")}
    return dict(zip(["scatter"], pytorch(cell)[1:], strict=False))
