import itertools
from typing import Any

import torch
from torch import Tensor
from torch.library import get_ctx, register_fake

from torch_npu._fake.quantization import storage_dtype, with_width

Ints = list[int] | None


def _outputs(weight: Tensor) -> int:
    """N. Eight int4 values share an int32 along the axis that is contiguous in memory."""
    if weight.dtype != torch.int32:
        return weight.shape[-1]
    along_k = weight.stride(-2) == 1 and (weight.stride(-1) != 1 or weight.shape[-2] == 1)
    return weight.shape[-1] * (1 if along_k else 8)


@register_fake("npu::npu_grouped_matmul")
@register_fake("npu::npu_grouped_matmul.List")
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    group_list: Tensor | Ints = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    output_dtype: int | torch.dtype | None = None,
    **_: Any,
) -> list[Tensor]:
    first, single = x[0], split_item in (2, 3)
    dtype = storage_dtype(output_dtype, first.dtype)
    widths = [_outputs(one) for one in weight] * (
        weight[0].shape[0] if weight[0].dim() == 3 and not single else 1
    )
    if isinstance(group_list, Tensor) and group_type == 2:
        groups, shape = group_list.shape[0], (first.shape[0], widths[0])
        if single:
            return [first.new_empty((groups, *shape))]
        return [first.new_empty(shape) for _ in range(groups)]
    if single:
        return [first.new_empty((sum(one.shape[0] for one in x), widths[0]), dtype=dtype)]

    rows: list[int | torch.SymInt]
    if len(x) == 1 and isinstance(group_list, Tensor):
        rows = [get_ctx().new_dynamic_size() for _ in widths]
    elif len(x) == 1 and group_list:
        rows = [end - begin for begin, end in itertools.pairwise([0, *group_list])]
    else:
        return [with_width(one, n, dtype) for one, n in zip(x, widths, strict=True)]
    return [first.new_empty(shape, dtype=dtype) for shape in zip(rows, widths, strict=True)]


@register_fake("npu::npu_transpose_batchmatmul")
def transpose_batchmatmul(
    x: Tensor,
    weight: Tensor,
    *,
    perm_x1: Ints = None,
    perm_x2: Ints = None,
    batch_split_factor: int | None = 1,
    **_: Any,
) -> Tensor:
    batch, m = x.permute(perm_x1 or (0, 1, 2)).shape[:2]
    n = weight.permute(perm_x2 or (0, 1, 2)).shape[2]
    factor = batch_split_factor or 1
    return x.new_empty((m, batch, n) if factor == 1 else (factor, m, batch // factor * n))


@register_fake("npu::npu_quant_matmul")
def quant_matmul(
    x1: Tensor, x2: Tensor, scale: Tensor, *, output_dtype: int | None = None, **_: Any
) -> Tensor:
    batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    shape = (*batch, x1.shape[-2], _outputs(x2))
    return x1.new_empty(shape, dtype=storage_dtype(output_dtype, torch.int8))


@register_fake("npu::npu_weight_quant_batchmatmul")
def weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    *_: object,
) -> Tensor:
    return with_width(x, _outputs(weight), x.dtype if quant_scale is None else torch.int8)


@register_fake("npu::npu_ffn")
def ffn(x: Tensor, *_: object, output_dtype: torch.dtype | None = None, **__: Any) -> Tensor:
    dtype = x.dtype if x.is_floating_point() else output_dtype or torch.float16
    return x.new_empty(x.shape, dtype=dtype)
