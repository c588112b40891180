"""Block pointers and tensor descriptors, as arithmetic on plain pointers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import triton.language as tl

from torch_npu._triton.program import Value


class Window(NamedTuple):
    """The handle of either: a block's place in a strided tensor. A descriptor has no offsets."""

    base: Value
    shape: Sequence[Value]
    strides: Sequence[Value]
    offsets: Sequence[Value] = ()

    def values(self) -> list[Value]:
        return [self.base, *self.shape, *self.strides, *self.offsets]

    def over(self, values: Iterator[Value]) -> "Window":
        """A window like this one, from the next values."""
        return Window(next(values), *([next(values) for _ in part] for part in self[1:]))

    def pointers(self, semantic: Any, block: Any, checked: Sequence[int]) -> tuple[Any, Any]:
        """The pointers of a block of that type, and the mask of the checked axes or None."""

        def wide(value: Value) -> Any:
            return semantic.cast(tl.tensor(value, tl.dtype(value.type.element)), tl.int64)

        pointers, mask = tl.tensor(self.base, tl.pointer_type(block.element_ty)), None
        for axis, size in enumerate(map(int, block.shape)):
            steps = semantic.cast(semantic.arange(0, size), tl.int64)
            index = semantic.add(steps, wide(self.offsets[axis]), False)
            for other in range(len(block.shape)):
                index = index if other == axis else semantic.expand_dims(index, other)
            offset = semantic.mul(index, wide(self.strides[axis]), False)
            pointers = semantic.add(pointers, offset, False)
            if axis in checked:
                below = semantic.less_than(index, wide(self.shape[axis]))
                inside = semantic.and_(semantic.greater_equal(index, 0), below)
                mask = inside if mask is None else semantic.and_(mask, inside)
        return pointers, mask
