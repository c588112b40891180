"""Where the types and limits of triton-ascend's operations differ from stock Triton's."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir
from triton.language.core import _unwrap_if_constexpr as plain
from triton.language.semantic import TritonSemantic

from torch_npu._triton.language.windows import Window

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

    def _str_to_dot_input_precision(self, name: str) -> Any:
        if name.lower() not in _PRECISIONS:
            raise ValueError(f"input_precision must be one of {list(_PRECISIONS)}, got {name!r}")
        return getattr(ir.INPUT_PRECISION, _PRECISIONS[name.lower()])

    def dot_scaled(self, *given: Any) -> Any:
        """An int8 scale is a power of two's exponent. A uint8 one has the bias of E8M0."""
        lhs, lhs_scale, lhs_format, rhs, rhs_scale, rhs_format, total, _, *rest = map(plain, given)
        if not all(rest[:2]):
            raise NotImplementedError("dot_scaled needs lhs_k_pack and rhs_k_pack")
        left = self._scaled(lhs, lhs_scale, lhs_format)
        right = self._scaled(self.permute(rhs, (1, 0)), rhs_scale, rhs_format)
        return self.dot(left, self.permute(right, (1, 0)), total, "ieee", 0, tl.float32)

    def _scaled(self, x: Any, scale: Any, format_: str) -> Any:
        if format_ not in ("bf16", "fp16", "e4m3", "e5m2"):
            raise ValueError(f"dot_scaled takes bf16, fp16, e4m3 or e5m2, got {format_!r}")
        x = self._bitcast_to_fp_type(x, format_)
        dtype = tl.float16 if format_ == "fp16" else tl.bfloat16
        x = self.cast(x, tl.float32)
        if scale is not None:
            size, groups = int(x.shape[1]), int(scale.shape[1])
            if scale.dtype not in (tl.int8, tl.uint8) or size % groups:
                raise ValueError(f"dot_scaled: {scale.type} is no scale for {x.type}")
            power = self.sub(self.cast(scale, tl.float32), 127 * scale.dtype.is_uint8(), False)
            power = self.take(power, 1, self.floordiv(self.arange(0, size), size // groups))
            x = self.mul(x, tl.exp2(power, _semantic=self), False)
        return self.cast(x, dtype)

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

    # Descriptors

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
        return tl.load(pointers, mask, _semantic=self)

    def descriptor_store(self, descriptor: Any, value: Any, offsets: Any) -> Any:
        self.validate_store_like(descriptor, value, offsets)
        pointers, mask = self._descriptor_at(descriptor, offsets)
        return tl.store(pointers, value, mask, _semantic=self)


def _hint(x: Any, name: str, values: list[int]) -> Any:
    if isinstance(x, tl.tensor):
        if len(values) != max(1, len(x.shape)):
            raise ValueError(f"A hint needs one value for each axis of {x.type}, got {values}")
        x.handle.hints[name] = values
    return x


def _points_at_narrow_float(pointer: Any) -> bool:
    element = getattr(pointer.dtype, "element_ty", tl.int32)
    return bool(element.is_floating() and element.primitive_bitwidth < 32)
