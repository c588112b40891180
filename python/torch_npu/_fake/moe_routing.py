from collections.abc import Sequence

import torch
from torch import Tensor, sym_min
from torch.library import register_fake

from torch_npu._fake.common import given, new_indices, statically_empty


def _top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


def _floats(like: Tensor, shape: Sequence[int], written: bool = True) -> Tensor:
    return like.new_empty(shape if written else (0,), dtype=torch.float32)


@register_fake("npu::npu_moe_gating_top_k_softmax")
def gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, ...]:
    y, experts = _top_k(x, k)
    return y, experts, torch.empty_like(experts)


@register_fake("npu::npu_moe_gating_top_k_softmax_v2")
def gating_top_k_softmax_v2(
    x: Tensor,
    *,
    k: int = 1,
    finished: Tensor | None = None,
    renorm: int | None = 0,
    output_softmax: bool | None = False,
) -> tuple[Tensor, ...]:
    return (*_top_k(x, k), _floats(x, x.shape, bool(output_softmax) and not renorm))


@register_fake("npu::npu_moe_gating_top_k")
def gating_top_k(x: Tensor, k: int, **_: object) -> tuple[Tensor, ...]:
    return (*_top_k(x, k), _floats(x, x.shape))


@register_fake("npu::npu_moe_init_routing")
def init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, ...]:
    rows = sym_min(active_num, x.shape[0]) * expert_idx.shape[1]
    slots = expert_idx.numel()
    return x.new_empty((rows, x.shape[1])), new_indices(x, slots), new_indices(x, slots)


@register_fake("npu::npu_moe_init_routing_v2")
def init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    **_: object,
) -> tuple[Tensor, ...]:
    slots = expert_idx.numel()
    rows = sym_min(active_num, slots) if active_num > 0 else slots
    shape: tuple[int, ...] = (rows, x.shape[1])
    if drop_pad_mode == 1:
        rows, shape = expert_num * expert_capacity, (expert_num, expert_capacity, x.shape[1])

    first, end = active_expert_range or (0, expert_num)
    counts = (expert_num, 2) if expert_tokens_num_type == 2 else (end - first,)
    moves_scale = quant_mode == -1 and given(scale, statically_empty(expert_idx)) is not None
    return (
        x.new_empty(shape, dtype=x.dtype if quant_mode == -1 else torch.int8),
        new_indices(x, slots),
        x.new_empty(counts if expert_tokens_num_flag else (0,), dtype=torch.int64),
        _floats(x, (rows,), moves_scale or quant_mode == 1),
    )


@register_fake("npu::npu_moe_finalize_routing")
def finalize_routing(
    expanded: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    rows: Tensor,
    experts: Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
) -> Tensor:
    scales = given(scales)
    tokens = rows.numel() // (k or 1) if scales is None else scales.shape[0]
    return expanded.new_empty((tokens, expanded.shape[-1]))


@register_fake("npu::npu_moe_compute_expert_tokens")
def compute_expert_tokens(sorted_experts: Tensor, num_expert: int) -> Tensor:
    return new_indices(sorted_experts, num_expert)


@register_fake("npu::npu_moe_re_routing")
def re_routing(
    tokens: Tensor, counts: Tensor, *, per_token_scales: Tensor | None = None, **_: object
) -> tuple[Tensor, ...]:
    rows = tokens.shape[0]
    scales = _floats(tokens, (rows,), given(per_token_scales) is not None)
    return (
        tokens.new_empty(tokens.shape),
        scales,
        new_indices(tokens, rows),
        counts.new_empty(counts.shape[1:]),
    )
