"""Block pointers, and the `load` and `store` that take them. Newer releases of Triton have none."""

import math
from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton.language.core import _unwrap_if_constexpr as plain
from triton.language.core import builtin, must_use_result

from torch_npu._triton.language.windows import Window


def _several(values: Any) -> list[Any]:
    values = plain(values)
    return [plain(v) for v in (values if isinstance(values, Sequence | tl.tuple) else [values])]


def _integers(values: Any, dtype: Any, semantic: Any) -> list[Any]:
    scalars = [semantic.to_tensor(value) for value in _several(values)]
    for scalar in scalars:
        if scalar.type.is_block() or not scalar.dtype.is_int():
            raise ValueError(f"A block pointer's layout takes integers, got {scalar.type}")
        if scalar.dtype.int_bitwidth > dtype.int_bitwidth:
            raise ValueError("Block pointers only support 32 bit offsets: add a `.to(tl.int32)`")
    return [semantic.cast(scalar, dtype).handle for scalar in scalars]


@builtin
def make_block_ptr(
    base: Any,
    shape: Any,
    strides: Any,
    offsets: Any,
    block_shape: Any,
    order: Any,
    _semantic: Any = None,
) -> Any:
    if not base.type.is_ptr() or _is_block_pointer(base):
        raise ValueError(f"A block pointer's base must be a single pointer, got {base.type}")
    sizes, strides = (_integers(part, tl.int64, _semantic) for part in (shape, strides))
    window = Window(base.handle, sizes, strides, _integers(offsets, tl.int32, _semantic))
    block = tl.block_type(base.type.element_ty, _several(block_shape))
    axes = list(range(len(block.shape)))
    if sorted(_several(order)) != axes or any(len(part) != len(axes) for part in window[1:]):
        raise ValueError(f"shape, strides, offsets and order need a value for each axis of {block}")
    return tl.tensor(window, tl.pointer_type(block))


@must_use_result("tl.advance gives a new block pointer, and leaves its argument as it was.")
@builtin
def advance(base: Any, offsets: Any, _semantic: Any = None) -> Any:
    steps = zip(base.handle.offsets, _integers(offsets, tl.int32, _semantic), strict=True)
    moved = [_semantic.builder.create_add(at, step) for at, step in steps]
    return tl.tensor(base.handle._replace(offsets=moved), base.type)


def _is_block_pointer(pointer: Any) -> bool:
    return isinstance(getattr(pointer, "handle", None), Window)


def _pointers(pointer: Any, mask: Any, checked: Any, semantic: Any) -> tuple[Any, Any]:
    """Plain pointers and their mask, from either kind."""
    axes = _several(checked) if plain(checked) is not None else []
    if not _is_block_pointer(pointer):
        if axes:
            raise ValueError("Only a block pointer takes a `boundary_check`")
        return pointer, mask
    block = pointer.type.element_ty
    if plain(mask) is not None:
        raise ValueError("A block pointer takes a `boundary_check`, and no `mask`")
    if not set(axes) <= set(range(len(block.shape))):
        raise ValueError(f"The boundary_check {axes} names an axis that {block} lacks")
    pair: tuple[Any, Any] = pointer.handle.pointers(semantic, block, axes)
    return pair


@builtin
def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: Any = "",
    cache_modifier: Any = "",
    eviction_policy: Any = "",
    volatile: Any = False,
    care_padding: Any = True,
    _semantic: Any = None,
) -> Any:
    """Lanes that are masked off hold zeros, even where the kernel does not care."""
    pointers, mask = _pointers(pointer, mask, boundary_check, _semantic)
    padding = plain(padding_option)
    if _is_block_pointer(pointer):
        allowed = ["zero", "nan"] if pointers.dtype.element_ty.is_floating() else ["zero"]
        if plain(other) is not None or (padding and padding not in allowed):
            raise ValueError(f"This block pointer takes no `other`, and pads with one of {allowed}")
        other = math.nan if padding == "nan" and mask is not None else None
    elif padding:
        raise ValueError("Only a block pointer takes a `padding_option`")
    how = {"cache_modifier": cache_modifier, "eviction_policy": eviction_policy}
    return tl.load(pointers, mask, other, **how, volatile=volatile, _semantic=_semantic)


@builtin
def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: Any = "",
    eviction_policy: Any = "",
    _semantic: Any = None,
) -> Any:
    if _is_block_pointer(pointer):
        block, given = pointer.type.element_ty, _semantic.to_tensor(value).type
        if given not in (block, block.element_ty):
            raise ValueError(f"The block pointer is for {block}, but the value is {given}")
    pointers, mask = _pointers(pointer, mask, boundary_check, _semantic)
    how = {"cache_modifier": cache_modifier, "eviction_policy": eviction_policy}
    return tl.store(pointers, value, mask, **how, _semantic=_semantic)
