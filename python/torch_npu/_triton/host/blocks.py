"""The operations that make, rearrange and combine whole blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torch_npu._triton.host import elementwise, formats
from torch_npu._triton.host.elementwise import Function
from torch_npu._triton.host.formats import Array, spread
from torch_npu._triton.program import Op

# Takes the left operands and then the right ones, as vectors.
Combine = Callable[[list[Array]], Sequence[Array]]


def function_of(op: Op) -> Function | None:
    """None if the operation is of another kind."""
    if not op.results:
        return None
    type_ = op.results[0].type
    source = op.operands[0].type.shape if op.operands else ()
    match op.name:
        case "constant":
            number = np.array(op.attributes, np.float64 if type_.is_float else None)
            held = formats.rounded(number, type_) if type_.is_float else number
            constant = held.astype(formats.dtype_of(type_))
            return lambda: constant
        case "make_range":
            steps = np.arange(type_.numel, dtype=np.int32)[None] + np.int32(op.attributes[0])
            return lambda: steps
        case "broadcast":
            return np.asarray
        case "splat" | "unsplat":
            ones = (-1, *[1] * len(type_.shape))
            return lambda x: x.reshape(ones)
        case "expand_dims":
            new_axis = (*[slice(None)] * (op.attributes[0] + 1), None)
            return lambda x: x[new_axis]
        case "reshape":
            return lambda x: spread(x, source).reshape(len(x), *type_.shape)
        case "trans":
            order = (0, *(axis + 1 for axis in op.attributes[0]))
            return lambda x: x.transpose(order)
        case "join":
            return lambda a, b: np.stack(np.broadcast_arrays(a, b), -1)
        case "split":
            return lambda x: (x[..., 0], x[..., -1])
        case "sort":
            return lambda x: _sorted(x, *op.attributes)
        case "histogram":
            return lambda x, mask=None: _histogram(x, mask, source, type_.numel)
        case "dot":
            return lambda a, b, c: _dot(op, a, b, c)
    return None


def _sorted(x: Array, descending: bool, is_unsigned: bool) -> Array:
    ordered = np.sort(formats.unsigned(x) if is_unsigned else x).view(x.dtype)
    return ordered[..., ::-1] if descending else ordered


def _histogram(x: Array, mask: Array | None, shape: tuple[int, ...], bins: int) -> Array:
    counted = spread((x >= 0) & (x < bins) & (True if mask is None else mask), shape)
    cells = x + np.arange(len(counted))[:, None] * bins
    counts = np.bincount(spread(cells, shape)[counted], minlength=len(counted) * bins)
    return counts.reshape(-1, bins).astype(np.int32)


def _dot(op: Op, a: Array, b: Array, c: Array) -> Array:
    type_ = op.results[0].type
    exact = None if type_.is_float else torch.float64  # Holds any sum of a block of int8 products.
    left, right = (
        formats.as_tensor(spread(x, operand.type.shape)).to(exact)
        for x, operand in zip((a, b), op.operands, strict=False)
    )
    product = torch.matmul(left, right).numpy()
    if type_.is_float:
        return formats.rounded(product + c, type_)
    total: Array = product.astype(np.int64).astype(np.int32) + c
    return total


def _ufunc_of(op: Op) -> Any:
    """The one that does all that a reduction's or a scan's region does, if there is one."""
    (region,) = op.regions
    if len(region.ops) != 1 or set(region.ops[0].operands) != set(region.arguments):
        return None
    (step,) = region.ops
    function = elementwise.INEXACT.get(step.name) or elementwise.function_of(step)
    commutes = isinstance(function, np.ufunc) and step.name not in ("sub", "fsub", "fdiv")
    return function if commutes and len(step.operands) == 2 else None


def _combined(combine: Combine, left: list[Array], right: list[Array]) -> list[Array]:
    results = combine([x.reshape(-1) for x in left + right])
    return [spread(x, (), left[0].size).reshape(left[0].shape) for x in results]


def _along_first(op: Op, blocks: Sequence[Array]) -> list[Array]:
    programs = max(map(len, blocks))
    shape, axis = op.operands[0].type.shape, op.attributes[0] + 1
    return [np.moveaxis(spread(x, shape, programs), axis, 0) for x in blocks]


def reduction(op: Op, combine: Combine) -> Function:
    type_, axis, ufunc = op.operands[0].type, op.attributes[0] + 1, _ufunc_of(op)

    def by_ufunc(x: Array) -> Array:
        if x.shape[axis] == 1:
            x = spread(x, type_.shape)
        result: Array = ufunc.reduce(x, axis, x.dtype)
        return formats.rounded(result, type_) if type_.is_float else result

    def by_pairs(*blocks: Array) -> Any:
        rows = _along_first(op, blocks)
        while len(rows[0]) > 1:
            even = len(rows[0]) // 2 * 2
            pairs = _combined(combine, [x[:even:2] for x in rows], [x[1::2] for x in rows])
            rows = [np.concatenate([p, x[even:]]) for p, x in zip(pairs, rows, strict=True)]
        return [x[0] for x in rows] if len(rows) > 1 else rows[0][0]

    return by_pairs if ufunc is None else by_ufunc


def scan(op: Op, combine: Combine) -> Function:
    type_, ufunc = op.operands[0].type, _ufunc_of(op)
    order = slice(None, None, -1 if op.attributes[1] else 1)

    def run(*blocks: Array) -> Any:
        rows = [x[order] for x in _along_first(op, blocks)]
        if ufunc is not None:
            total = ufunc.accumulate(rows[0], 0, rows[0].dtype)
            rows = [formats.rounded(total, type_) if type_.is_float else total]
        else:
            for gap in (1 << level for level in range((len(rows[0]) - 1).bit_length())):
                sums = _combined(combine, [x[:-gap] for x in rows], [x[gap:] for x in rows])
                rows = [np.concatenate([x[:gap], s]) for s, x in zip(sums, rows, strict=True)]
        results = [np.moveaxis(x[order], 0, op.attributes[0] + 1) for x in rows]
        return results if len(results) > 1 else results[0]

    return run
