"""Takes the language's values apart and rebuilds them, to carry them through control flow."""

from collections.abc import Iterator
from typing import Any

import triton.language as tl

from torch_npu._triton.language.windows import Window
from torch_npu._triton.program import Value


def flatten(value: Any) -> list[Value]:
    """What a value of the language holds at run time."""
    return [
        part
        for handle in _handles(value)
        for part in (handle.values() if isinstance(handle, Window) else [handle])
    ]


def rebuild(like: Any, values: Iterator[Value]) -> Any:
    """A value of the same type, which holds the next values."""
    handles = [h.over(values) if isinstance(h, Window) else next(values) for h in _handles(like)]
    return like.type._unflatten_ir(handles, 0)[0] if handles else like


def _handles(value: Any) -> list[Any]:
    if isinstance(value, tl.tuple):
        return [handle for part in value for handle in _handles(part)]
    handles: list[Any] = []
    if isinstance(value, tl.core.base_value):
        value._flatten_ir(handles)
    return [handle for handle in handles if handle is not None]
