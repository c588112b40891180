"""`triton.language.extra.cann.extension`: slices, hints, and a few operations on blocks."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton.language.core import _unwrap_if_constexpr as plain
from triton.language.core import builtin

from torch_npu._triton.language.libdevice import atan2, finitef, isfinited

__all__ = ["atan2", "cast", "compile_hint", "extract_slice", "finitef", "flip", "get_element"]
__all__ += ["index_select_simd", "insert_slice", "isfinited", "multibuffer", "parallel", "scope"]
__all__ += ["sort"]


def __getattr__(name: str) -> Any:
    raise AttributeError(
        f"triton.language.extra.cann.extension has no attribute {name!r} under anynpu, which "
        f"implements {', '.join(__all__)}"
    )


# Slices


def _for_each_axis(x: Any, **lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    for name, values in lists.items():
        if len(values) != len(x.shape):
            raise ValueError(f"{name} needs a value for each axis of {x.type}, got {len(values)}")
    return list(zip(*(map(plain, values) for values in lists.values()), strict=True))


def _offset(value: Any, semantic: Any) -> Any:
    return semantic.cast(semantic.to_tensor(value), tl.int32)


def _check_fits(x: Any, axis: int, offset: Any, size: int, stride: int) -> bool:
    """Whether the slice is the whole axis."""
    first, extent = offset if isinstance(offset, int) else 0, int(x.shape[axis])
    if size < 1 or stride < 1 or first < 0 or first + (size - 1) * stride >= extent:
        raise ValueError(
            f"A slice of {size} from {first} in steps of {stride} does not fit axis {axis} of "
            f"{x.type}"
        )
    return size == extent


@builtin
def extract_slice(ful: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None) -> Any:
    axes = _for_each_axis(ful, offsets=offsets, sizes=sizes, strides=strides)
    for axis, (offset, size, stride) in enumerate(axes):
        if not _check_fits(ful, axis, offset, size, stride):
            steps = _semantic.mul(_semantic.arange(0, size), stride, False)
            ful = _semantic.take(ful, axis, _semantic.add(steps, _offset(offset, _semantic), False))
    return ful


@builtin
def insert_slice(
    ful: Any, sub: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Any = None
) -> Any:
    axes = _for_each_axis(ful, offsets=offsets, sizes=sizes, strides=strides)
    if sub.type != tl.block_type(ful.dtype, [size for _, size, _ in axes]):
        raise ValueError(f"insert_slice: {sub.type} is not the slice {sizes} of {ful.type}")
    for axis, place in enumerate(axes):
        _check_fits(ful, axis, *place)
    operands = [ful.handle, sub.handle, *(_offset(at, _semantic).handle for at, _, _ in axes)]
    steps = [stride for _, _, stride in axes]
    return tl.tensor(
        _semantic.builder.make("insert_slice", operands, ful.handle.type, steps), ful.type
    )


@builtin
def get_element(src: Any, indice: Any, _semantic: Any = None) -> Any:
    ones = [1] * len(src.shape)
    return _semantic.unsplat(extract_slice(src, indice, ones, ones, _semantic=_semantic))


# Other operations on blocks


def _axis(x: Any, dim: Any) -> int:
    rank, axis = len(x.shape), plain(dim)
    if not -rank <= axis < rank:
        raise ValueError(f"{x.type} has no axis {axis}")
    return int(axis % rank)


@builtin
def flip(ptr: Any, dim: Any = -1, _semantic: Any = None) -> Any:
    axis = _axis(ptr, dim)
    size = int(ptr.shape[axis])
    return _semantic.take(ptr, axis, _semantic.sub(size - 1, _semantic.arange(0, size), False))


@builtin
def sort(ptr: Any, dim: Any = -1, descending: Any = False, _semantic: Any = None) -> Any:
    if _axis(ptr, dim) != len(ptr.shape) - 1:
        raise ValueError(f"sort takes only the last axis, got {plain(dim)} for {ptr.type}")
    how = bool(plain(descending)), ptr.dtype.is_int_unsigned()
    return tl.tensor(_semantic.builder.make("sort", [ptr.handle], ptr.handle.type, *how), ptr.type)


@builtin
def cast(
    input: Any,
    dtype: Any,
    fp_downcast_rounding: Any = None,
    bitcast: Any = False,
    overflow_mode: Any = None,
    _semantic: Any = None,
) -> Any:
    x, mode, to = _semantic.to_tensor(input), plain(overflow_mode), plain(dtype).scalar
    if mode not in (None, "trunc", "saturate"):
        raise ValueError(f"overflow_mode must be 'trunc' or 'saturate', got {mode!r}")
    if mode == "saturate" and to.is_int() and not (to.is_bool() or plain(bitcast)):
        low, high = to.get_int_min_value(), to.get_int_max_value()
        if x.dtype.is_int():
            low, high = (
                max(low, x.dtype.get_int_min_value()),
                min(high, x.dtype.get_int_max_value()),
            )
        else:
            x = _semantic.cast(x, tl.float64 if x.dtype.is_fp64() else tl.float32)
        x = _semantic.maximum(x, low, tl.PropagateNan.NONE)
        x = _semantic.minimum(x, high, tl.PropagateNan.NONE)
    return tl.cast(x, dtype, fp_downcast_rounding, bitcast, _semantic=_semantic)


@builtin
def index_select_simd(
    src: Any,
    dim: Any,
    index: Any,
    src_shape: Any,
    src_offset: Any,
    read_shape: Any,
    _semantic: Any = None,
) -> Any:
    """Loads a tile of a contiguous tensor, with the positions `index` on the axis `dim`."""
    rank, chosen = len(src_shape), plain(dim)
    if not 0 <= chosen < rank or plain(read_shape[chosen]) != -1 or len(index.shape) != 1:
        raise ValueError("index_select_simd takes a vector `index`, and -1 at read_shape[dim]")
    offsets: Any = 0
    mask = _semantic.to_tensor(True)
    for axis in range(rank):
        size, at = _semantic.cast(_semantic.to_tensor(src_shape[axis]), tl.int64), index
        if axis != chosen:
            steps = _semantic.arange(0, plain(read_shape[axis]))
            at = _semantic.add(steps, plain(src_offset[axis]), False)
        for other in range(rank):
            at = at if other == axis else _semantic.expand_dims(at, other)
        if axis != chosen:
            mask = _semantic.and_(mask, _semantic.less_than(at, size))
        offsets = _semantic.add(_semantic.mul(offsets, size, False), at, False)
    return tl.load(_semantic.add(src, offsets, False), mask, _semantic=_semantic)


# Hints to Ascend's compiler. They change no value.


@builtin
def compile_hint(ptr: Any, hint_name: Any, hint_val: Any = None, _semantic: Any = None) -> None:
    if not isinstance(plain(hint_name), str):
        raise TypeError(f"A hint's name must be a string, got {hint_name}")


@builtin
def multibuffer(src: Any, size: Any, _semantic: Any = None) -> None:
    if plain(size) != 2:
        raise ValueError(f"multibuffer takes only the size 2, got {plain(size)}")


class parallel(tl.range):  # type: ignore[misc]
    """A `range` whose iterations Ascend may share out between vector cores."""

    __triton_builtin__ = True

    def __init__(self, *args: Any, bind_sub_block: Any = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


class scope:
    """Says which kind of core runs the statements of a `with`."""

    __triton_builtin__ = True

    def __init__(self, core_mode: Any = None, _semantic: Any = None, **hints: Any) -> None:
        if plain(core_mode) not in (None, "cube", "vector"):
            raise ValueError(f"core_mode must be 'cube' or 'vector', got {plain(core_mode)!r}")

    def __enter__(self) -> "scope":
        return self

    def __exit__(self, *_: object) -> None:
        pass
