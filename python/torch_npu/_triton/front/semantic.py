"""Where the types and limits of triton-ascend's operations differ from stock Triton's."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir
from triton.language.semantic import TritonSemantic

from torch_npu._triton.front.windows import Window

_PRECISIONS = {"ieee": "IEEE", "hf32": "TF32", "tf32": "TF32"}


class Semantic(TritonSemantic):  # type: ignore[misc]
    def arange(self, start: int, end: int, **_: Any) -> Any:
        if not (isinstance(start, int) and isinstance(end, int)):
            raise ValueError("arange's arguments must be of type tl.constexpr")
        if not 0 <= start < end < 2**31:
            raise ValueError(f"arange needs 0 <= start < end < 2**31, got {start} and {end}")
        block = tl.block_type(tl.int32, [end - start])
        handle = self.builder.create_make_range(block.to_ir(self.builder), start, end)
        return tl.tensor(handle, block)

    def logical_and(self, a: Any, b: Any) -> Any:
        return self.and_(self.cast(a, tl.int1), self.cast(b, tl.int1))

    def logical_or(self, a: Any, b: Any) -> Any:
        return self.or_(self.cast(a, tl.int1), self.cast(b, tl.int1))

    def not_(self, x: Any) -> Any:
        return self.invert(x)  # Of an integer, each bit.

    def reshape(self, x: Any, shape: Sequence[int], can_reorder: bool) -> Any:
        return super().reshape(x, shape, False)  # Ascend keeps the order in any case.

    def reduction(self, blocks: Sequence[Any], axis: int | None, fill_region: Any) -> Any:
        if axis is None:
            flatten = super().reshape
            blocks = [flatten(x, [x.numel.value], len(blocks) == 1) for x in blocks]
        return super().reduction(blocks, axis or 0, fill_region)

    def take(self, x: Any, axis: int, index: Any) -> Any:
        """`x`, with the positions that a vector names on one axis."""
        shape = [int(size) for size in x.shape]
        shape[axis] = int(index.shape[0])
        spread = self.builder.along(index.handle, axis, shape)
        handle = self.builder.create_gather(x.handle, spread, axis)
        return tl.tensor(handle, tl.block_type(x.dtype, shape))

    def cat(self, a: Any, b: Any, can_reorder: bool) -> Any:
        if len(a.shape) != 1 or len(b.shape) != 1 or not can_reorder:
            raise ValueError("cat takes two vectors, and can_reorder=True")
        count = int(a.shape[0])
        index = self.arange(0, count + int(b.shape[0]))
        first = self.less_than(index, self.to_tensor(count))
        left = self.take(a, 0, self.where(first, index, 0))
        right = self.take(b, 0, self.where(first, 0, self.sub(index, count, False)))
        return self.where(first, left, right)

    def _str_to_dot_input_precision(self, name: str) -> Any:
        if name.lower() not in _PRECISIONS:
            raise ValueError(f"input_precision must be one of {list(_PRECISIONS)}, got {name!r}")
        return getattr(ir.INPUT_PRECISION, _PRECISIONS[name.lower()])

    # Hints

    def multiple_of(self, x: Any, values: list[int]) -> Any:
        return _hint(x, "tt.divisibility", values)

    def max_contiguous(self, x: Any, values: list[int]) -> Any:
        return _hint(x, "tt.contiguity", values)

    def max_constancy(self, x: Any, values: list[int]) -> Any:
        return _hint(x, "tt.constancy", values)

    # Atomic operations take every dtype.

    def atom_red_typechecking_impl(self, pointer: Any, value: Any, mask: Any, op: str) -> Any:
        if not pointer.dtype.is_ptr() or pointer.dtype.is_const():
            raise ValueError(f"atomic_{op} needs a pointer that can be written, got {pointer.type}")
        value = self.cast(value, pointer.dtype.element_ty)
        mask = self.to_tensor(True if mask is None else mask)
        if pointer.type.is_block():
            value, mask = (self.broadcast_impl_shape(x, pointer.type.shape) for x in (value, mask))
        elif value.type.is_block() or mask.type.is_block():
            raise ValueError(f"atomic_{op} got a block of values for a single pointer")
        return pointer, value, mask

    def atomic_cas(self, pointer: Any, expected: Any, value: Any, sem: str, scope: str) -> Any:
        _, expected, _ = self.atom_red_typechecking_impl(pointer, expected, None, "cas")
        _, value, _ = self.atom_red_typechecking_impl(pointer, value, None, "cas")
        how = self._str_to_sem(sem), self._str_to_scope(scope)
        old = self.builder.create_atomic_cas(pointer.handle, expected.handle, value.handle, *how)
        return tl.tensor(old, value.type)

    def atomic_max(self, pointer: Any, *rest: Any) -> Any:
        if _points_at_narrow_float(pointer):
            return self._narrow_extremum(ir.ATOMIC_OP.MAX, pointer, *rest)
        return super().atomic_max(pointer, *rest)

    def atomic_min(self, pointer: Any, *rest: Any) -> Any:
        if _points_at_narrow_float(pointer):
            return self._narrow_extremum(ir.ATOMIC_OP.MIN, pointer, *rest)
        return super().atomic_min(pointer, *rest)

    def _narrow_extremum(
        self, kind: Any, pointer: Any, value: Any, mask: Any, sem: str, scope: str
    ) -> Any:
        operands = self.atom_red_typechecking_impl(pointer, value, mask, kind.name.lower())
        how = self._str_to_sem(sem), self._str_to_scope(scope)
        old = self.builder.create_atomic_rmw(kind, *(x.handle for x in operands), *how)
        return tl.tensor(old, operands[1].type)

    # Block pointers and descriptors

    def advance(self, pointer: Any, offsets: Any) -> Any:
        window, steps = pointer.handle, self._convert_to_ir_values(offsets, require_i64=False)
        moved = [
            self.builder.create_add(at, self.builder.create_int_cast(step, at.type, True))
            for at, step in zip(window.offsets, steps, strict=True)
        ]
        return tl.tensor(window._replace(offsets=moved), pointer.type)

    def _load_block_pointer(
        self, pointer: Any, mask: Any, other: Any, checked: Any, padding: Any, *how: Any
    ) -> Any:
        if mask is not None or other is not None:
            raise ValueError("A load through a block pointer takes neither `mask` nor `other`")
        block = pointer.type.element_ty
        axes = self._canonicalize_boundary_check(checked, block.shape)
        return self._load_window(pointer.handle, block, axes, padding, *how)

    def _load_window(self, window: Window, block: Any, axes: Any, padding: Any, *how: Any) -> Any:
        pointers, mask = window.pointers(self, block, axes)
        other = None
        if mask is not None and padding == ir.PADDING_OPTION.PAD_NAN:
            if not block.element_ty.is_floating():
                raise ValueError(f"{block.element_ty} cannot be padded with NaN")
            other = self.to_tensor(float("nan"))
        return self._load_legacy(pointers, mask, other, (), None, *how)

    def _store_block_pointer(
        self, pointer: Any, value: Any, mask: Any, checked: Any, *how: Any
    ) -> Any:
        block = pointer.type.element_ty
        if mask is not None:
            raise ValueError("A store through a block pointer takes no `mask`")
        if value.dtype != block.element_ty or (value.type.is_block() and value.type != block):
            raise ValueError(f"The block pointer is for {block}, but the value is {value.type}")
        axes = self._canonicalize_boundary_check(checked, block.shape)
        pointers, mask = pointer.handle.pointers(self, block, axes)
        return self._store_legacy(pointers, value, mask, (), *how)

    def make_tensor_descriptor(self, base: Any, *layout: Any) -> Any:
        if len(layout) > 3 and layout[3] != "zero":
            raise NotImplementedError(f"A descriptor pads with zeros, not with {layout[3]!r}")
        return super().make_tensor_descriptor(base, *layout)

    def _descriptor_at(self, descriptor: Any, offsets: Any) -> tuple[Any, Any]:
        axes = range(len(descriptor.block_shape))
        if len(offsets) != len(axes):
            raise ValueError(f"Expected {len(axes)} offsets, got {len(offsets)}")
        at = self._convert_to_ir_values(offsets, require_i64=False)
        window: Window = descriptor.handle._replace(offsets=at)
        return window.pointers(self, descriptor.block_type, axes)

    def descriptor_load(self, descriptor: Any, offsets: Any, *_: str) -> Any:
        pointers, mask = self._descriptor_at(descriptor, offsets)
        return self.load(pointers, mask, None, (), "", "", "", False)

    def descriptor_store(self, descriptor: Any, value: Any, offsets: Any) -> Any:
        self.validate_store_like(descriptor, value, offsets)
        pointers, mask = self._descriptor_at(descriptor, offsets)
        return self.store(pointers, value, mask, (), "", "")


def _hint(x: Any, name: str, values: list[int]) -> Any:
    if isinstance(x, tl.tensor):
        if len(values) != max(1, len(x.shape)):
            raise ValueError(f"A hint needs one value for each axis of {x.type}, got {values}")
        x.handle.hints[name] = values
    return x


def _points_at_narrow_float(pointer: Any) -> bool:
    element = getattr(pointer.dtype, "element_ty", tl.int32)
    return bool(element.is_floating() and element.primitive_bitwidth < 32)
