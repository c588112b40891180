"""Rewrites a `Program` so that each axis of each block is a power of two, as CUDA's compiler needs.

The added lanes hold anything at all. They are kept from memory, and from whatever combines lanes.
"""

import math
from collections.abc import Sequence

from torch_npu._triton.front.builder import Builder
from torch_npu._triton.program import Block, Op, Program, Type, Value

_Shape = tuple[int, ...]


class Uncompilable(Exception):
    """Its text goes on from "the GPU's compiler"."""


def padded(program: Program) -> Program:
    padder = _Padder(Builder(program.line))
    return Program(program.name, program.line, padder.copy(program.body), program.parameters)


def _grown(shape: _Shape) -> _Shape:
    return tuple(1 << (size - 1).bit_length() for size in shape)


def _wide(type_: Type) -> Type:
    return Type(type_.element, _grown(type_.shape))


class _Padder:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._new: dict[Value, Value] = {}

    def copy(self, block: Block) -> Block:
        with self._builder.region([_wide(value.type) for value in block.arguments]) as copy:
            self._map(block.arguments, copy.arguments)
            copy.yields = self._inline(block)
        return copy

    def _map(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        for before, after in zip(old, new, strict=True):
            after.hints |= before.hints
            self._new[before] = after

    def _inline(self, block: Block) -> list[Value]:
        for op in block.ops:
            self._builder.line = op.line
            self._map(op.results, self._rewrite(op, [self._new[x] for x in op.operands]))
        return [self._new[value] for value in block.yields]

    def _same(self, op: Op, operands: Sequence[Value]) -> list[Value]:
        types = [_wide(result.type) for result in op.results]
        regions = [self.copy(region) for region in op.regions]
        self._builder.line = op.line
        made = self._builder.add(op.name, operands, types, *op.attributes)
        made.regions = regions
        return made.results

    def _rewrite(self, op: Op, operands: list[Value]) -> list[Value]:
        if op.name == "gather":
            return [self._gather(operands[0], operands[1], op.attributes[0])]
        if op.name == "insert_slice":
            return [self._insert(op, *operands)]
        if all(_wide(value.type) == value.type for value in (*op.operands, *op.results)):
            return self._same(op, operands)
        builder, shape = self._builder, op.operands[0].type.shape if op.operands else ()
        match op.name:
            case "load":
                zeros = builder.full(operands[0].type.pointee, 0)
                operands = [*self._masked(operands[:2], 1, shape), *(operands[2:] or [zeros])]
            case "store" | "atomic_rmw":
                operands = self._masked(operands, 2, shape)
            case "histogram":
                operands = self._masked(operands, 1, shape)
            case "assert":
                always = builder.full(operands[0].type, 1)
                operands = [builder.create_select(self._real(shape), operands[0], always)]
            case "dot":
                for side, axis in enumerate((len(shape) - 1, len(shape) - 2)):
                    real = self._real(op.operands[side].type.shape, [axis])
                    zeros = builder.full(operands[side].type, 0)
                    operands[side] = builder.create_select(real, operands[side], zeros)
            case "reshape":
                return [self._reshape(operands[0], shape, op.results[0].type.shape)]
            case "reduce" | "scan" if _grown(shape)[op.attributes[0]] != shape[op.attributes[0]]:
                return self._combine_real(op, operands)
            case "atomic_cas" | "print":
                raise Uncompilable(f"has no {op.name} for a block of {list(shape)}")
        return self._same(op, operands)

    def _positions(self, size: int) -> Value:
        return self._builder.create_make_range(Type("int32", (size,)), 0, size)

    def _real(self, shape: _Shape, axes: Sequence[int] | None = None) -> Value:
        """The mask of the lanes that the block had, on those axes."""
        builder, grown = self._builder, _grown(shape)
        mask = builder.full(Type("int1", grown), 1)
        for axis in range(len(shape)) if axes is None else axes:
            if grown[axis] != shape[axis]:
                positions = self._positions(grown[axis])
                real = builder.create_icmpSLT(positions, builder.full(positions.type, shape[axis]))
                mask = builder.create_and(mask, builder.along(real, axis, grown))
        return mask

    def _masked(self, operands: list[Value], position: int, shape: _Shape) -> list[Value]:
        """The operand at `position`, if there is one, is a mask and the last."""
        mask = self._real(shape)
        if len(operands) > position:
            mask = self._builder.create_and(mask, operands[position])
        return [*operands[:position], mask]

    def _gather(self, x: Value, index: Value, axis: int) -> Value:
        """From the flattened block: on one of more axes, the compiler may abort the process."""
        builder, shape = self._builder, index.type.shape
        index = builder.create_int_cast(index, Type("int32"), True)
        # A stray index would read outside shared memory.
        index = builder.create_and(index, builder.full(index.type, x.type.shape[axis] - 1))
        flat = builder.full(index.type, 0)
        for other, size in enumerate(x.type.shape):
            digit = index if other == axis else builder.along(self._positions(size), other, shape)
            flat = builder.create_add(
                builder.create_mul(flat, builder.full(flat.type, size)), digit
            )
        x, flat = (builder.create_reshape(v, [v.type.numel], False) for v in (x, flat))
        return builder.create_reshape(self._take(x, flat), shape, False)

    def _take(self, x: Value, index: Value) -> Value:
        """Shared memory holds neither pointers nor single bits."""
        builder = self._builder
        if x.type.is_pointer:
            taken = builder.create_gather(builder.create_ptr_to_int(x, Type("int64")), index, 0)
            return builder.create_int_to_ptr(taken, x.type)
        if x.type.element == "int1":
            bytes_ = builder.create_int_cast(x, Type("int8"), False)
            taken = builder.create_gather(bytes_, index, 0)
            return builder.create_icmpNE(taken, builder.full(taken.type, 0))
        return builder.create_gather(x, index, 0)

    def _insert(self, op: Op, x: Value, part: Value, *offsets: Value) -> Value:
        """Each lane takes the nearest element of the slice, and keeps it if it is its own."""
        builder = self._builder
        chosen = builder.full(Type("int1", x.type.shape), 1)
        for axis, (offset, stride) in enumerate(zip(offsets, *op.attributes, strict=True)):
            size = op.operands[1].type.shape[axis]
            if size == op.operands[0].type.shape[axis]:
                continue
            steps = self._positions(x.type.shape[axis])
            steps = builder.create_sub(steps, builder.create_splat(steps.type, offset))
            stride_, last = (builder.full(steps.type, number) for number in (stride, size - 1))
            nearest = builder.create_minui(builder.create_udiv(steps, stride_), last)
            hits = builder.create_icmpEQ(builder.create_mul(nearest, stride_), steps)
            chosen = builder.create_and(chosen, builder.along(hits, axis, x.type.shape))
            shape = (*x.type.shape[: axis + 1], *part.type.shape[axis + 1 :])
            if size == 1:
                part = builder.create_broadcast(part, shape)
            else:
                part = self._gather(part, builder.along(nearest, axis, shape), axis)
        return builder.create_select(chosen, part, x)

    def _reshape(self, x: Value, source: _Shape, target: _Shape) -> Value:
        builder = self._builder
        if [size for size in source if size > 1] == [size for size in target if size > 1]:
            return builder.create_reshape(x, _grown(target), False)
        lanes = self._positions(math.prod(_grown(target)))
        index = self._renumber(
            self._renumber(lanes, _grown(target), target), source, _grown(source)
        )
        taken = self._gather(builder.create_reshape(x, [x.type.numel], False), index, 0)
        return builder.create_reshape(taken, _grown(target), False)

    def _renumber(self, flat: Value, old: _Shape, new: _Shape) -> Value:
        """From flat positions in the shape `old` to those of the same indices in `new`."""
        builder = self._builder
        total = builder.full(flat.type, 0)
        for axis, size in enumerate(old):
            digit = builder.create_udiv(flat, builder.full(flat.type, math.prod(old[axis + 1 :])))
            digit = builder.create_urem(digit, builder.full(flat.type, size))
            scaled = builder.create_mul(total, builder.full(flat.type, new[axis]))
            total = builder.create_add(scaled, digit)
        return total

    def _combine_real(self, op: Op, blocks: list[Value]) -> list[Value]:
        """Each lane brings a flag, and one without it is passed over. So no identity is needed."""
        builder, (region,), count = self._builder, op.regions, len(blocks)
        flags = self._real(op.operands[0].type.shape, op.attributes[:1])
        flags = builder.create_int_cast(flags, Type("int32"), False)
        scalars = [*(value.type for value in region.yields), Type("int32")]
        with builder.region(scalars * 2) as combine:
            *left, has_left = combine.arguments[: count + 1]
            *right, has_right = combine.arguments[count + 1 :]
            self._map(region.arguments, left + right)
            zero = builder.constant("int32", 0)
            no_left, no_right = (builder.create_icmpEQ(has, zero) for has in (has_left, has_right))
            for a, b, both in zip(left, right, self._inline(region), strict=True):
                known = builder.create_select(no_right, a, both)
                combine.yields.append(builder.create_select(no_left, b, known))
            combine.yields.append(builder.create_or(has_left, has_right))
        types = [_wide(result.type) for result in op.results]
        types.append(Type("int32", types[0].shape))
        made = builder.add(op.name, [*blocks, flags], types, *op.attributes)
        made.regions = [combine]
        return made.results[:count]
