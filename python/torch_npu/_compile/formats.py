"""Storage formats while tracing. A format is a label on a real storage, which a fake one lacks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException

from torch_npu._formats import Format
from torch_npu._records import records

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


@torch.library.custom_op("anynpu_traced::format_cast", mutates_args=())
def _format_cast(x: Tensor, acl_format: int) -> Tensor:
    dense = x.clone(memory_format=torch.contiguous_format)
    cast: Tensor = torch.ops.npu.npu_format_cast(dense, acl_format)
    return cast


_format_cast.register_fake(lambda x, _format: x.new_empty(x.shape))
_format_cast.register_autograd(lambda _context, grad: (grad, None))
FORMAT_CAST: OpOverload = torch.ops.anynpu_traced.format_cast.default


def install() -> None:
    forms: dict[str, Callable[..., Any]] = {
        "cast": _cast,
        "empty": _empty,
        "untraced": _break_graph,
    }
    for record in records():
        if record.format_form:
            _when_traced(record.op, forms[record.format_form])


def _when_traced(op: OpOverload, form: Callable[..., Any]) -> None:
    real = functools.partial(op._op_dk, _COMPOSITE)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return form(op, *args, **kwargs) if active_fake_mode() else real(*args, **kwargs)

    op.py_impl(_COMPOSITE)(kernel)


def _break_graph(op: OpOverload, *_args: Any, **_kwargs: Any) -> Any:
    raise DataDependentOutputException(op)


def _cast(op: OpOverload, x: Tensor, acl_format: int | Tensor, **dtypes: int | None) -> Any:
    plain = not isinstance(acl_format, Tensor) and all(dtype is None for dtype in dtypes.values())
    return FORMAT_CAST(x, acl_format) if plain else _break_graph(op)


def _empty(op: OpOverload, size: list[int], *, acl_format: int = Format.ND, **options: Any) -> Any:
    tensor = op._op_dk(_COMPOSITE, size, **options)
    return tensor if acl_format in (Format.ND, Format.NCHW) else FORMAT_CAST(tensor, acl_format)
