from collections.abc import Sequence

import torch
from torch import Tensor, sym_max, sym_min
from torch.library import register_fake

from torch_npu._fake.common import given, new_indices, statically_empty

Range = Sequence[int] | None
Gradients = tuple[Tensor, Tensor | None]


def _rows(like: Tensor, count: int) -> Tensor:
    return like.new_empty((count, like.shape[-1]))


def _like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape)


def _probs(probs: Tensor | None, tokens: Tensor) -> Tensor | None:
    return given(probs, probs is not None and probs.dim() == 2 and statically_empty(tokens))


def _unpermuted(rows: Tensor, sorted_indices: Tensor, probs: Tensor | None, topk: int) -> Tensor:
    probs = given(probs)
    return _rows(rows, sorted_indices.numel() // topk if probs is None else probs.shape[0])


def _unpermute_grads(
    grad: Tensor, sorted_indices: Tensor, rows: int, probs: Tensor | None
) -> tuple[Tensor, Tensor]:
    probs_grad = _like(_probs(probs, sorted_indices))
    return _rows(grad, rows), grad.new_empty(()) if probs_grad is None else probs_grad


@register_fake("npu::npu_moe_token_permute")
def permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    slots = indices.numel()
    wanted = 0 if num_out_tokens is None else num_out_tokens
    rows = sym_min(wanted, slots) if wanted > 0 else sym_max(slots + wanted, 0)
    return _rows(tokens, rows), new_indices(indices, slots)


@register_fake("npu::npu_moe_token_permute_grad")
def permute_grad(tokens: Tensor, grad: Tensor, *_: object) -> Tensor:
    return _rows(grad, tokens.shape[0])


@register_fake("npu::npu_moe_token_permute_grad_v2")
def permute_grad_v2(grad: Tensor, sorted_indices: Tensor, tokens: int, *_: object) -> Tensor:
    return _rows(grad, tokens)


@register_fake("npu::npu_moe_token_unpermute")
def unpermute(
    rows: Tensor, sorted_indices: Tensor, probs: Tensor | None = None, *_: object
) -> Tensor:
    return _unpermuted(rows, sorted_indices, probs, 1)


@register_fake("npu::npu_moe_token_unpermute_grad")
def unpermute_grad(
    rows: Tensor, grad: Tensor, sorted_indices: Tensor, probs: Tensor | None = None, *_: object
) -> tuple[Tensor, Tensor]:
    return _unpermute_grads(grad, sorted_indices, rows.shape[0], probs)


@register_fake("npu::npu_moe_token_unpermute_grad_v2")
def unpermute_grad_v2(
    grad: Tensor,
    sorted_indices: Tensor,
    rows: int,
    dtype: torch.dtype,
    probs: Tensor | None = None,
    *_: object,
) -> tuple[Tensor, Tensor]:
    return _unpermute_grads(grad, sorted_indices, rows, probs)


@register_fake("anynpu::moe_token_permute_with_ep")
def permute_with_ep(
    tokens: Tensor,
    indices: Tensor,
    probs: Tensor | None = None,
    range: Range = None,
    num_out_tokens: int | None = None,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor | None]:
    if not range:
        permuted, sorted_indices = permute(tokens, indices, num_out_tokens)
        return permuted, sorted_indices, None
    rows = range[1] - range[0]
    probs = given(probs, statically_empty(indices))
    return (
        _rows(tokens, rows),
        new_indices(indices, indices.numel()),
        None if probs is None else probs.new_empty((rows,)),
    )


@register_fake("anynpu::moe_token_permute_with_ep_grad")
def permute_with_ep_grad(
    grad: Tensor,
    sorted_indices: Tensor,
    probs_grad: Tensor | None = None,
    topk: int = 1,
    range: Range = None,
    *_: object,
) -> Gradients:
    tokens = sorted_indices.numel() // topk
    has_probs = bool(range) and given(probs_grad, statically_empty(grad)) is not None
    return _rows(grad, tokens), grad.new_empty((tokens, topk)) if has_probs else None


@register_fake("anynpu::moe_token_unpermute_with_ep")
def unpermute_with_ep(
    rows: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    topk: int = 1,
    range: Range = None,
    *_: object,
) -> Tensor:
    return _unpermuted(rows, sorted_indices, probs, topk if range else 1)


@register_fake("anynpu::moe_token_unpermute_with_ep_grad")
def unpermute_with_ep_grad(
    grad: Tensor,
    sorted_indices: Tensor,
    rows: Tensor | None = None,
    probs: Tensor | None = None,
    topk: int = 1,
    range: Range = None,
    *_: object,
) -> Gradients:
    count = slots = sorted_indices.numel()
    if rows is not None and rows.dim() == 2:
        count = rows.shape[0]
    elif range and list(range) != [-1, -1]:
        start, end = (sym_max(at + slots, 0) if at < 0 else sym_min(at, slots) for at in range)
        count = end - start
    return _rows(grad, count), _like(_probs(probs, sorted_indices))


@register_fake("anynpu::_moe_token_unpermute_backward")
def unpermute_backward(
    grad: Tensor,
    sorted_indices: Tensor,
    permuted_tokens: Tensor | None,
    probs: Tensor | None,
    topk: int,
    range: Range,
    rows: int,
) -> Gradients:
    return _rows(grad, rows), _like(probs)


@register_fake("npu::npu_moe_token_permute_with_routing_map")
def map_permute(
    tokens: Tensor,
    routing_map: Tensor,
    *,
    probs: Tensor | None = None,
    num_out_tokens: int | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor]:
    wanted = tokens.shape[0] if num_out_tokens is None else num_out_tokens
    parts = routing_map.shape[1 if drop_and_pad else 0]
    rows = 0 if statically_empty(routing_map) else wanted // parts * parts
    probs = _probs(probs, routing_map)
    return (
        _rows(tokens, rows),
        None if probs is None else probs.new_empty((rows,)),
        new_indices(tokens, rows),
    )


@register_fake("npu::npu_moe_token_permute_with_routing_map_grad")
def map_permute_grad(
    grad: Tensor,
    probs_grad: Tensor | None,
    sorted_indices: Tensor,
    routing_map: Tensor,
    experts: int,
    tokens: int,
    drop_and_pad: bool,
) -> Gradients:
    probs_grad = given(probs_grad, statically_empty(sorted_indices))
    return _rows(grad, tokens), None if probs_grad is None else probs_grad.new_empty(
        (tokens, experts)
    )


@register_fake("npu::_npu_moe_token_unpermute_with_routing_map")
def map_unpermute(
    rows: Tensor,
    sorted_indices: Tensor,
    restore_shape: Sequence[int],
    *,
    probs: Tensor | None = None,
    routing_map: Tensor | None = None,
    drop_and_pad: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    dense = given(probs)
    tokens = _rows(rows, restore_shape[0] if dense is None else dense.shape[0])
    probs = _probs(probs, tokens)
    count = rows.shape[0] if drop_and_pad else 0
    return (
        tokens,
        new_indices(rows, count),
        new_indices(rows, count),
        None if probs is None else probs.new_empty(rows.shape[:1]),
    )


@register_fake("npu::npu_moe_token_unpermute_with_routing_map_grad")
def map_unpermute_grad(
    grad: Tensor,
    out_index: Tensor,
    token_ids: Tensor,
    routing_map: Tensor | None,
    rows: Tensor | None,
    probs: Tensor | None,
    *_: object,
) -> Gradients:
    return _rows(grad, out_index.shape[0]), _like(_probs(probs, grad))
