"""Rewrites each access so that its addresses are a sum of terms, which is never written out.

In `pointer + rows[:, None] * stride + columns[None, :]`, one term then gives the start of each row
and the other shows that a row is contiguous. So rows can be copied whole.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torch_npu._triton.host.formats import Array
from torch_npu._triton.program import ACCESSES, Block, Value

_MAX_DEPTH = 8  # Of the additions that are taken apart.


class Term(NamedTuple):
    axes: tuple[slice | None, ...]  # The index that gives its array the access's rank.
    scale: np.int64  # To bytes.


def split_addresses(body: Block) -> None:
    """An access's first attribute becomes its terms, whose values replace the pointer operand."""
    for op in body.walk():
        if op.name in ACCESSES:
            pointer = op.operands[0]
            rank = len(pointer.type.shape)
            found = list(_terms(pointer, list(range(rank)), 1, 0))
            terms = [
                Term(
                    (slice(None), *(slice(None) if a in axes else None for a in range(rank))), size
                )
                for _, axes, size in found
            ]
            op.attributes = (terms, pointer.type.pointee, *op.attributes)
            op.operands[:1] = [value for value, _, _ in found]
    body.prune()


def _terms(
    value: Value, axes: list[int], scale: int, depth: int
) -> Iterator[tuple[Value, list[int], np.int64]]:
    op = value.op
    name = op.name if op and axes and depth < _MAX_DEPTH else None
    if op and name in ("addptr", "add") and value.type.itemsize >= 4:
        yield from _terms(op.operands[0], axes, scale, depth + 1)
        size = value.type.pointee.itemsize if name == "addptr" else scale
        yield from _terms(op.operands[1], axes, size, depth + 1)
    elif op and name == "expand_dims":
        (axis,) = op.attributes
        yield from _terms(op.operands[0], axes[:axis] + axes[axis + 1 :], scale, depth)
    elif op and name == "splat":
        yield op.operands[0], [], np.int64(scale)
    elif op and (name == "broadcast" or (name == "int_cast" and _keeps_value(value))):
        yield from _terms(op.operands[0], axes, scale, depth)
    else:
        yield value, axes, np.int64(scale)


def _keeps_value(cast: Value) -> bool:
    assert cast.op is not None
    return bool(cast.op.attributes[0]) and cast.type.itemsize >= cast.op.operands[0].type.itemsize


def rows_and_columns(terms: Sequence[Term], values: Sequence[Array]) -> tuple[Array, Array | None]:
    """Two arrays whose sum is the addresses. The second varies on the last axis alone."""
    rows: Array | None = None
    columns: Array | None = None
    for (axes, scale), value in zip(terms, values, strict=True):
        part = value[axes] * scale
        if part.size == part.shape[-1] > 1 and part.ndim > 1:
            columns = part if columns is None else columns + part
        else:
            rows = part if rows is None else rows + part
    if rows is None:
        assert columns is not None
        return np.zeros((1,) * columns.ndim, np.int64), columns
    return rows, columns
