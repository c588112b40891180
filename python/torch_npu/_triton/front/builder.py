"""Stands in for Triton's MLIR builder, whose sizes must be powers of two. Records a `Block`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch_npu._triton.language.windows import Window
from torch_npu._triton.program import Block, Line, Op, Type, Value

# Their result has the type of their last operand.
ARITHMETIC = frozenset(
    """add sub mul sdiv udiv srem urem umulhi shl lshr ashr and or xor minsi minui maxsi maxui iabs
    fadd fsub fmul fdiv frem fabs fneg fma minimumf minnumf maximumf maxnumf select""".split()  # noqa: SIM905
)
# These compute in float32 at least.
MATHEMATICS = frozenset(
    """exp exp2 log log2 sin cos sqrt rsqrt erf floor ceil precise_sqrt precise_divf""".split()  # noqa: SIM905
)
CASTS = frozenset(
    """si_to_fp ui_to_fp fp_to_si fp_to_ui fp_ext fp_trunc fp_to_fp int_cast bitcast ptr_to_int
    int_to_ptr""".split()  # noqa: SIM905
)
_TYPE_NAMES = {"half": "fp16", "float": "fp32", "double": "fp64"}


class CachePolicy(NamedTuple):
    """What newer releases of Triton make an attribute of, for a load or a store."""

    arguments: tuple[Any, ...]


class _Combination:
    """A reduction or a scan, whose region Triton fills in."""

    def __init__(self, op: Op) -> None:
        self._op = op

    def get_region(self, _index: int) -> Op:
        return self._op

    def get_result(self, index: int) -> Value:
        return self._op.results[index]

    def verify(self) -> bool:
        (region,) = self._op.regions
        return [v.type.element for v in region.yields] == [v.type.element for v in self._op.results]


class Builder:
    options: Any
    codegen_fns: dict[str, Any]
    module_map: dict[str, Any]

    def __init__(self, line: Line) -> None:
        self.block = Block()
        self.line = line

    def add(
        self, name: str, operands: Sequence[Value], types: Sequence[Type], *attributes: Any
    ) -> Op:
        op = Op(name, list(operands), attributes, self.line)
        op.results = [Value(type_, op) for type_ in types]
        self.block.ops.append(op)
        return op

    def make(self, name: str, operands: Sequence[Value], type_: Type, *attributes: Any) -> Value:
        return self.add(name, operands, [type_], *attributes).results[0]

    @contextlib.contextmanager
    def region(self, types: Sequence[Type] = ()) -> Iterator[Block]:
        outer, self.block = self.block, Block([Value(type_) for type_ in types])
        try:
            yield self.block
        finally:
            self.block = outer

    def constant(self, element: str, value: Any) -> Value:
        type_ = Type(element.removeprefix("u"))
        if type_.is_float:
            value = float(value)
        elif element == "int1":
            value = bool(value)
        else:
            half = 1 << (8 * type_.itemsize - 1)
            value = (int(value) + half) % (2 * half) - half
        return self.make("constant", [], type_, value)

    def widened(self, name: str, operands: Sequence[Value], *attributes: Any) -> Value:
        """An operation that has no form for floats below 32 bits."""
        type_ = operands[0].type
        if not type_.is_float:
            raise ValueError(f"Expected a floating-point dtype but got {type_.element}")
        if type_.itemsize >= 4:
            return self.make(name, operands, type_, *attributes)
        wide = Type("fp32", type_.shape)
        up, down = ("fp_ext", "fp_trunc") if type_.itemsize == 2 else ("fp_to_fp", "fp_to_fp")
        result = self.make(name, [self.make(up, [x], wide) for x in operands], wide, *attributes)
        return self.make(down, [result], type_)

    def full(self, type_: Type, value: Any) -> Value:
        scalar = self.constant(type_.element, value)
        return self.create_splat(type_, scalar) if type_.shape else scalar

    def along(self, vector: Value, axis: int, shape: Sequence[int]) -> Value:
        """Lays a vector along one axis of a block, and repeats it over the others."""
        for other in range(len(shape)):
            if other != axis:
                vector = self.create_expand_dims(vector, other)
        return vector if vector.type.shape == tuple(shape) else self.create_broadcast(vector, shape)

    # The rest is what Triton calls.

    def __getattr__(self, method: str) -> Callable[..., Value]:
        verb, _, name = method.partition("_")
        if verb == "get" and name.endswith("_ty"):
            type_: Any = Type(_TYPE_NAMES.get(name[:-3], name[:-3]))
            return lambda: type_
        if verb == "get" and name.startswith(("int", "uint", "fp", "bf")):
            return functools.partial(self.constant, name)
        if verb != "create":
            raise AttributeError(f"anynpu's Triton has no {method}")
        if name in ARITHMETIC:
            return lambda *operands: self.make(name, operands, operands[-1].type)
        if name in MATHEMATICS:
            return lambda *operands: self.widened(name, operands)
        if name in CASTS:
            return lambda x, to, *how: self.make(name, [x], Type(to.element, x.type.shape), *how)
        if name.startswith(("icmp", "fcmp")):
            return lambda a, b: self.make(name, [a, b], Type("int1", a.type.shape))
        raise NotImplementedError(f"anynpu cannot run {name} in a Triton kernel on npu")

    def get_ptr_ty(self, pointee: Type, _address_space: int) -> Type:
        return Type("*" + pointee.element)

    def get_block_ty(self, scalar: Type, shape: Sequence[int]) -> Type:
        return Type(scalar.element, _sizes(shape))

    def get_cache_policy(self, *how: Any) -> CachePolicy:
        return CachePolicy(how)

    def get_null_value(self, type_: Type) -> Value:
        return self.constant(type_.element, 0)

    def get_all_ones_value(self, type_: Type) -> Value:
        return self.constant(type_.element, -1)

    def create_get_program_id(self, axis: int) -> Value:
        return self.make("get_program_id", [], Type("int32"), axis)

    def create_get_num_programs(self, axis: int) -> Value:
        return self.make("get_num_programs", [], Type("int32"), axis)

    def create_make_range(self, type_: Type, start: int, _end: int) -> Value:
        return self.make("make_range", [], type_, start)

    def create_clampf(self, x: Value, low: Value, high: Value, propagate_nan: Any) -> Value:
        return self.make("clampf", [x, low, high], x.type, propagate_nan)

    def create_splat(self, type_: Type, x: Value) -> Value:
        return self.make("splat", [x], Type(x.type.element, type_.shape))

    def create_unsplat(self, x: Value) -> Value:
        return self.make("unsplat", [x], Type(x.type.element))

    def create_broadcast(self, x: Value, shape: Sequence[int]) -> Value:
        return self.make("broadcast", [x], Type(x.type.element, _sizes(shape)))

    def create_expand_dims(self, x: Value, axis: int) -> Value:
        shape = (*x.type.shape[:axis], 1, *x.type.shape[axis:])
        return self.make("expand_dims", [x], Type(x.type.element, shape), axis)

    def create_reshape(self, x: Value, shape: Sequence[int], can_reorder: bool) -> Value:
        return self.make("reshape", [x], Type(x.type.element, _sizes(shape)), can_reorder)

    def create_trans(self, x: Value, order: Sequence[int]) -> Value:
        shape = tuple(x.type.shape[axis] for axis in order)
        return self.make("trans", [x], Type(x.type.element, shape), _sizes(order))

    def create_join(self, a: Value, b: Value) -> Value:
        return self.make("join", [a, b], Type(a.type.element, (*a.type.shape, 2)))

    def create_split(self, x: Value) -> list[Value]:
        return self.add("split", [x], [Type(x.type.element, x.type.shape[:-1])] * 2).results

    def create_gather(self, x: Value, index: Value, axis: int) -> Value:
        return self.make("gather", [x, index], Type(x.type.element, index.type.shape), axis)

    def create_histogram(self, x: Value, bins: int, mask: Value | None) -> Value:
        return self.make("histogram", _given(x, mask), Type("int32", (bins,)))

    def create_dot(self, a: Value, b: Value, c: Value, precision: Any, _imprecise: int) -> Value:
        return self.make("dot", [a, b, c], c.type, precision)

    def create_addptr(self, pointer: Value, offset: Value) -> Value:
        return self.make("addptr", [pointer, offset], pointer.type)

    def create_load(self, pointer: Value, *how: Any) -> Value:
        return self.make("load", [pointer], pointer.type.pointee, *how)

    def create_masked_load(
        self, pointer: Value, mask: Value, other: Value | None, *how: Any
    ) -> Value:
        type_ = pointer.type.pointee
        if mask.type.element != "int1":
            raise ValueError(f"A mask must be boolean, got {mask.type.element}")
        return self.make("load", [pointer, mask, other or self.full(type_, 0)], type_, *how)

    def create_store(self, pointer: Value, value: Value, *how: Any) -> None:
        self.add("store", [pointer, value], [], *how)

    def create_masked_store(self, pointer: Value, value: Value, mask: Value, *how: Any) -> None:
        self.add("store", [pointer, value, mask], [], *how)

    def create_atomic_rmw(
        self, kind: Any, pointer: Value, value: Value, mask: Value, *how: Any
    ) -> Value:
        return self.make("atomic_rmw", [pointer, value, mask], value.type, kind, *how)

    def create_atomic_cas(self, pointer: Value, expected: Value, value: Value, *how: Any) -> Value:
        return self.make("atomic_cas", [pointer, expected, value], value.type, *how)

    def create_make_tensor_descriptor(self, *parts: Any) -> Window:
        return Window(*parts[:3])

    def create_print(
        self, prefix: str, as_hex: bool, values: Sequence[Value], signed: Sequence[bool]
    ) -> None:
        self.add("print", values, [], prefix, bool(as_hex), list(signed))

    def create_assert(self, condition: Value, message: str) -> None:
        self.add("assert", [condition], [], message)

    def create_assume(self, condition: Value) -> None:
        self.add("assume", [condition], [])

    def create_barrier(self) -> None:
        self.add("barrier", [], [])

    def create_reduce(self, blocks: Sequence[Value], axis: int) -> _Combination:
        shape = blocks[0].type.shape[:axis] + blocks[0].type.shape[axis + 1 :]
        types = [Type(block.type.element, shape) for block in blocks]
        return _Combination(self.add("reduce", blocks, types, axis))

    def create_scan(self, blocks: Sequence[Value], axis: int, reverse: bool) -> _Combination:
        return _Combination(self.add("scan", blocks, [b.type for b in blocks], axis, bool(reverse)))

    def create_block_with_parent(self, op: Op, types: Sequence[Type]) -> Block:
        self.block = Block([Value(type_) for type_ in types])
        op.regions.append(self.block)
        return self.block

    def create_reduce_ret(self, *values: Value) -> None:
        self.block.yields = list(values)

    create_scan_ret = create_reduce_ret

    def get_insertion_point(self) -> Block:
        return self.block

    def restore_insertion_point(self, block: Block) -> None:
        self.block = block


def _sizes(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(int(value) for value in values)


def _given(*values: Value | None) -> list[Value]:
    return [value for value in values if value is not None]
