"""Gives autograd PyTorch's dropout masks and pooling indices in a traced program.

Its formulas read no other form, while a recorded call gives Ascend's when the graph runs. So the
call is followed by a step that decodes its result, which is dead code if nothing reads it.
"""

import contextvars
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_npu import _C
from torch_npu._fake import results as fake

aten = torch.ops.aten


def is_wanted_plain(op: OpOverload, args: Sequence[Any]) -> bool:
    return (
        _C._in_pytorch_results()
        and fake.gives_ascends_form(op, args)
        and args[0].device.type == "npu"
    )


def counts_bit_places(op: OpOverload, kwargs: Mapping[str, Any]) -> bool:
    """Whether this is `bit_places` in side_results.cpp."""
    is_of_bytes = op is aten.arange.default and kwargs.get("dtype") == torch.uint8
    return is_of_bytes and _C._in_pytorch_results()


def record(mode: Any, op: OpOverload, args: Any, kwargs: Any) -> tuple[Tensor, Tensor]:
    """Both decoders take either form, as real tensors have PyTorch's while they are traced."""
    context = contextvars.copy_context()
    context.run(fake.is_recording.set, True)
    with mode:
        result, side = context.run(op, *args, **kwargs)
        if op is fake.DROPOUT:
            return result, fake.DROPOUT_BACKWARD(torch.ones_like(result), side, 1.0) != 0
        steps = args[2] if len(args) > 2 and args[2] else args[1]  # The stride, or the window.
        return result, _plain_indices(side, result.shape, args[0].shape[-1], steps[0], steps[-1])


@torch.library.custom_op("anynpu_traced::plain_indices", mutates_args=())
def _plain_indices(
    indices: Tensor, shape: Sequence[int], width: int, row_step: int, column_step: int
) -> Tensor:
    """The inverse of `pooling_mask` in side_results.cpp."""
    if indices.dtype == torch.int8 and indices.shape[-2] == 1:
        rows, columns = (torch.arange(size, device=indices.device) for size in shape[-2:])
        indices = (rows[:, None] * (row_step * width) + columns * column_step).expand(shape)
    elif indices.dtype == torch.int8:
        indices = indices.flatten(-2).view(torch.int32)[..., : math.prod(shape[-2:])].view(shape)
    return indices.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


@_plain_indices.register_fake
def _(indices: Tensor, shape: Sequence[int], *_: int) -> Tensor:
    return indices.new_empty(shape, dtype=torch.int64)
