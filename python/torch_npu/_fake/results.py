"""Gives fake npu tensors the strides, indices and masks that real results have."""

import contextvars
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from torch_npu import _C
from torch_npu._patches import Patch

aten = torch.ops.aten

POOLS = (
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
    aten.adaptive_max_pool3d.default,
)
DROPOUT = aten.native_dropout.default
DROPOUT_BACKWARD = aten.native_dropout_backward.default
# With the position of their indices or mask.
_BACKWARDS = {
    aten.max_pool2d_with_indices_backward.default: 7,
    aten.max_pool3d_with_indices_backward.default: 7,
    aten.adaptive_max_pool2d_backward.default: 2,
    aten.adaptive_max_pool3d_backward.default: 2,
    DROPOUT_BACKWARD: 1,
}
# With the position of an argument that may be int32.
_TAKING_INT32 = {
    aten.nll_loss_forward.default: 1,
    aten.nll_loss_backward.default: 2,
    aten.nll_loss2d_forward.default: 1,
    aten.nll_loss2d_backward.default: 2,
    aten.multilabel_margin_loss_forward.default: 1,
    aten.multilabel_margin_loss_backward.default: 2,
    aten.max_unpool2d.default: 1,
    aten.max_unpool3d.default: 1,
}


def is_fake_npu(value: object) -> bool:
    return isinstance(value, FakeTensor) and value.fake_device.type == "npu"


@functools.cache
def gives_contiguous(op: object) -> bool:
    return isinstance(op, OpOverload) and _C._gives_contiguous(
        op._schema.name, op._schema.overload_name
    )


def by_rows(result: Any) -> Any:
    """Copies the npu tensors in a result that are not contiguous."""
    if isinstance(result, list):
        return [by_rows(part) for part in result]
    if isinstance(result, tuple):
        return tuple(map(by_rows, result))
    if (
        is_fake_npu(result)
        and result.layout == torch.strided
        and not is_contiguous_or_false(result)
    ):
        return aten.clone.default(result, memory_format=torch.contiguous_format)
    return result


def takes_ascends_form(op: object, args: Sequence[Any]) -> bool:
    """Whether an argument has a form that only an npu kernel can read."""
    if op is DROPOUT_BACKWARD:
        packed = args[1].dtype == torch.uint8 and args[1].dim() == 1
        return packed and _C._rule_applies("dropout-mask")
    if op in _BACKWARDS:
        return args[_BACKWARDS[op]].dtype in (torch.int8, torch.int32)
    return op in _TAKING_INT32 and args[_TAKING_INT32[op]].dtype == torch.int32


def gives_ascends_form(op: object, args: Sequence[Any]) -> bool:
    if op is DROPOUT:
        return args[1] not in (0, 1) and args[2] is not False and _C._rule_applies("dropout-mask")
    return op in POOLS and _C._pooling_indices_dtype(op._schema.name) != torch.int64


def _in_pytorchs_form(op: OpOverload, args: Sequence[Any]) -> tuple[Any, ...]:
    if op in _BACKWARDS:
        position, shape = _BACKWARDS[op], args[0].shape
    else:
        position, shape = _TAKING_INT32[op], args[_TAKING_INT32[op]].shape
    plain = args[position].new_empty(
        shape, dtype=torch.bool if op is DROPOUT_BACKWARD else torch.int64
    )
    return *args[:position], plain, *args[position + 1 :]


def _side_result(op: OpOverload, args: Sequence[Any], plain: Tensor) -> Tensor:
    if op is DROPOUT:
        return plain.new_empty((plain.numel() + 127) // 128 * 16, dtype=torch.uint8)
    dtype = _C._pooling_indices_dtype(op._schema.name)
    if dtype != torch.int8:
        return plain.new_empty(plain.shape, dtype=dtype)
    sides = [args[1]] if isinstance(args[1], int) else args[1]
    width = ((math.prod(plain.shape[-2:]) + 15) // 16 + 1) * 32
    return plain.new_empty((*plain.shape[:-2], sides[0] * sides[-1], width), dtype=dtype)


_stock_dispatch = FakeTensorMode.dispatch
# Inductor's pooling is defined by a call of ATen's, whose plain indices it reads.
INDUCTORS_POOL = "prims::_low_memory_max_pool_with_offsets"
# Whether a tracer is recording the call, which will then run outside `_with_pytorch_results`.
is_recording = contextvars.ContextVar("is_recording", default=False)


def _dispatch(
    self: FakeTensorMode,
    func: OpOverload,
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, object] | None = None,
) -> object:
    on_npu = bool(args) and is_fake_npu(args[0])
    if on_npu and takes_ascends_form(func, args):
        with self:
            args = _in_pytorchs_form(func, args)
    if on_npu and func is aten.rot90.default and gives_contiguous(aten.flip.default):
        args = by_rows(tuple(args))  # It transposes what flip gives.
    call = functools.partial(_stock_dispatch, self, func, types, args, kwargs or {})
    if on_npu and getattr(func, "_name", None) == INDUCTORS_POOL:
        return _C._with_pytorch_results(call)
    result: Any = call()
    if result is NotImplemented:
        return result
    is_seen = on_npu and (is_recording.get() or not _C._in_pytorch_results())
    if is_seen and gives_ascends_form(func, args):
        with self:
            result = result[0], _side_result(func, args, result[1])
    return by_rows(result) if gives_contiguous(func) else result


Patch("Fake kernels are the same for every device, and some never reach the dispatcher.").set(
    FakeTensorMode, dispatch=_dispatch
)
