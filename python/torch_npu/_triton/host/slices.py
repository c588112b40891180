"""Takes elements out of a block, and writes a slice into one."""

from collections import Counter

import numpy as np

from torch_npu._triton.host.batch import Batch
from torch_npu._triton.host.formats import Array, spread
from torch_npu._triton.program import Op


def _in_range(op: Op, batch: Batch, index: Array, size: int) -> Array:
    if index.min() >= 0 and index.max() < size:
        return index
    stray = (index < 0) | (index >= size)
    deed = f"uses position {index[stray][0]} of a block's axis of {size}"
    batch.refuse_access(op, int(stray.nonzero()[0][0]), deed)
    return np.where(stray, 0, index)


def gather(op: Op, batch: Batch, x: Array, index: Array) -> Array:
    axis = op.attributes[0] + 1
    index = _in_range(op, batch, index, op.operands[0].type.shape[axis - 1])
    if x.shape[axis] == 1:
        return x
    if index.size != index.shape[axis]:
        return np.take_along_axis(x, index, axis)
    return x.take(index.reshape(-1), axis)


def filled_in_place(loop: Op) -> dict[int, Op]:
    """By position, the blocks that a loop carries only to insert a slice, and that operation.

    Such a loop starts from a copy, so that an iteration costs the slice and not the whole block.
    """
    (body,) = loop.regions
    inner = [value for op in body.walk() for region in op.regions for value in region.yields]
    uses = Counter([*body.yields, *inner, *(value for op in body.walk() for value in op.operands)])
    return {
        position: new.op
        for position, (old, new) in enumerate(zip(body.arguments[1:], body.yields, strict=True))
        if new.op and new.op.name == "insert_slice" and new.op.operands[0] is old
        if uses[old] == uses[new] == 1
    }


def own_copy(op: Op, batch: Batch, x: Array) -> Array:
    return spread(x, op.results[0].type.shape, len(batch.programs)).copy()


def insert_in_place(op: Op, batch: Batch, x: Array, part: Array, *offsets: Array) -> Array:
    (strides,) = op.attributes
    axes = list(zip(offsets, op.operands[1].type.shape, strides, x.shape[1:], strict=True))
    if all(len(at) == 1 and 0 <= at[0] < n - (size - 1) * step for at, size, step, n in axes):
        slices = (slice(at[0], at[0] + size * step, step) for at, size, step, _ in axes)
        x[(slice(None), *slices)] = part
        return x
    rows, *steps = np.indices((len(x), *op.operands[1].type.shape), sparse=True)
    places = [
        _in_range(op, batch, at.reshape(-1, *[1] * len(axes)) + count * step, extent)
        for count, (at, _, step, extent) in zip(steps, axes, strict=True)
    ]
    x[(rows, *places)] = part
    return x


def insert(op: Op, batch: Batch, x: Array, *rest: Array) -> Array:
    return insert_in_place(op, batch, own_copy(op, batch, x), *rest)
