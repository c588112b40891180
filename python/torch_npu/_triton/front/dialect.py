"""The functions of `triton.language` that take more in triton-ascend than in stock Triton."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.compiler.code_generator import BoundJITMethod
from triton.language.core import _unwrap_if_constexpr as plain
from triton.language.core import builtin

from torch_npu._triton.front.functions import as_jit, is_interpreted
from torch_npu._triton.language import block_pointers, extension

_ON_EVERY_FLOAT = "exp exp2 log log2 cos sin sqrt sqrt_rn rsqrt div_rn erf floor"
_METHODS = {
    "advance": block_pointers.advance,
    **{
        name: getattr(extension, name)
        for name in ("extract_slice", "insert_slice", "get_element", "cast", "index_select_simd")
    },
}


@builtin
def _cat(
    input: Any, other: Any, can_reorder: Any = False, dim: Any = 0, _semantic: Any = None
) -> Any:
    """Keeps the order, and takes blocks of different lengths."""
    axis = plain(dim) % len(input.shape)
    count = int(input.shape[axis])
    index = _semantic.arange(0, count + int(other.shape[axis]))
    first = _semantic.less_than(index, count)
    left = _semantic.take(input, axis, _semantic.where(first, index, 0))
    right = _semantic.take(
        other, axis, _semantic.where(first, 0, _semantic.sub(index, count, False))
    )
    spread = _semantic.builder.along(first.handle, axis, left.handle.type.shape)
    return _semantic.where(tl.tensor(spread, left.type.with_element_ty(tl.int1)), left, right)


@builtin
def _cdiv(x: Any, div: Any, _semantic: Any = None) -> Any:
    x, div = plain(x), plain(div)
    if not isinstance(x, tl.tensor) and not isinstance(div, tl.tensor):
        exact = isinstance(x, int) and isinstance(div, int)
        return tl.constexpr(-(-x // div) if exact else math.ceil(x / div))
    x, div = _semantic.to_tensor(x), _semantic.to_tensor(div)
    if x.dtype.is_int() and div.dtype.is_int():
        return _semantic.floordiv(_semantic.add(x, _semantic.sub(div, 1, False), False), div)
    return _semantic.cast(_ceil(_semantic.truediv(x, div), _semantic=_semantic), x.dtype)


@builtin
def _ceil(x: Any, _semantic: Any = None) -> Any:
    x = _semantic.to_tensor(x)
    return x if x.dtype.is_int() else inspect.unwrap(tl.ceil)(x, _semantic=_semantic)


@builtin
def _max(
    *args: Any,
    propagate_nan: Any = False,
    _semantic: Any = None,
    _generator: Any = None,
    **kwargs: Any,
) -> Any:
    largest = _generator.call_JitFunction(tl.max, args, kwargs)
    if plain(propagate_nan) in (False, tl.PropagateNan.NONE) or isinstance(largest, tl.tuple):
        return largest
    arguments = inspect.getcallargs(tl.max.fn, *args, **kwargs)
    x = arguments["input"]
    if not x.dtype.is_floating():
        return largest
    arguments["input"] = _semantic.not_equal(x, x)
    any_nan = _semantic.cast(_generator.call_JitFunction(tl.max, (), arguments), tl.int1)
    return _semantic.where(any_nan, math.nan, largest)


@functools.cache
def _replacements() -> dict[int, Callable[..., Any]]:
    """By the identity of the stock function: hashing a JITFunction would parse it."""
    pairs = [
        (tl.load, block_pointers.load),
        (tl.store, block_pointers.store),
        (tl.tensor.store, block_pointers.store),
        (tl.make_block_ptr, block_pointers.make_block_ptr),
        (tl.advance, block_pointers.advance),
        (tl.cat, _cat),
        (tl.cdiv, _cdiv),
        (tl.ceil, _ceil),
        (tl.max, _max),
        (tl.cast, extension.cast),
        (tl.tensor.to, extension.cast),
    ]
    for name in _ON_EVERY_FLOAT.split():
        stock = getattr(tl.math, name)
        pairs.append((stock, builtin(inspect.unwrap(stock))))  # Without its check of the dtype.
    return {id(as_jit(stock)): ours for stock, ours in pairs}


def in_dialect(function: Any, arguments: list[Any]) -> tuple[Any, list[Any]]:
    """What to call, and with what, for a kernel's call."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, tl.tensor) and id(function.__func__) in _replacements():
        function, arguments = function.__func__, [owner, *arguments]
    return _replacements().get(id(function), function), arguments


def method(tensor: Any, name: str) -> Any:
    """A method that stock Triton's generator would not find, or None."""
    if is_interpreted(function := getattr(tl, name, None)) and hasattr(tl.tensor, name):
        return BoundJITMethod(tensor, as_jit(function))
    return _METHODS[name].__get__(tensor) if name in _METHODS else None
