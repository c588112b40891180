"""Builds Triton's own IR from a `Program` whose blocks are powers of two."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir

from torch_npu._triton.front.builder import CASTS, CachePolicy
from torch_npu._triton.gpu.padding import Uncompilable, padded
from torch_npu._triton.program import Block, Op, Program, Type, Value

_SYMBOLS = {"div_rz": "__nv_fdiv_rz"}


def text_of(program: Program) -> str:
    context = ir.context()
    ir.load_dialects(context)
    return str(emit(padded(program), [None] * len(program.parameters), context))


def emit(program: Program, facts: Sequence[str | None], context: Any) -> Any:
    """`facts` has a `D` for each argument that is a multiple of 16."""
    builder = ir.builder(context)
    builder.set_loc(program.line.file, program.line.number, 0)
    emitter, module = _Emitter(builder, context), builder.create_module()
    types = [emitter.type_of(argument.type) for argument in program.body.arguments]
    signature = builder.get_function_ty(types, [])
    function = builder.get_or_insert_function(module, program.name, signature, "public", False)
    module.push_back(function)
    entry = function.add_entry_block()
    for position, ((name, _), fact) in enumerate(zip(program.parameters, facts, strict=True)):
        argument = function.args(position)
        argument.set_loc(builder.create_name_loc(name, argument.get_loc()))
        if fact == "D":
            function.set_arg_attr(position, "tt.divisibility", 16)
    builder.set_insertion_point_to_start(entry)
    emitter.fill(program.body, entry)
    builder.ret([])
    module.context = context
    if not module.verify():
        raise Uncompilable("refuses its operations")
    return module


class _Emitter:
    def __init__(self, builder: Any, context: Any) -> None:
        self._builder, self._context = builder, context
        self._made: dict[Value, Any] = {}

    def type_of(self, type_: Type) -> Any:
        dtype = tl.dtype(type_.element.lstrip("*"))
        for _ in range(type_.element.count("*")):
            dtype = tl.pointer_type(dtype)
        return (tl.block_type(dtype, list(type_.shape)) if type_.shape else dtype).to_ir(
            self._builder
        )

    def fill(self, block: Block, target: Any) -> list[Any]:
        """Builds at the insertion point, which is in `target`. Gives what the block yields."""
        self._define(block.arguments, [target.arg(i) for i in range(len(block.arguments))])
        for op in block.ops:
            self._builder.set_loc(op.line.file, op.line.number, 0)
            operands = [self._made[value] for value in op.operands]
            if op.regions:
                made = self._with_regions(op, operands)
                results = [made.get_result(i) for i in range(len(op.results))]
            else:
                made = self._plain(op, operands)
                results = made if len(op.results) > 1 else [made][: len(op.results)]
            self._define(op.results, results)
        return [self._made[value] for value in block.yields]

    def _define(self, values: Sequence[Value], made: Sequence[Any]) -> None:
        for value, handle in zip(values, made, strict=True):
            self._made[value] = handle
            for name, numbers in value.hints.items():
                handle.set_attr(name, ir.make_attr(numbers, self._context))

    def _plain(self, op: Op, operands: list[Any]) -> Any:
        builder, name, how = self._builder, op.name, op.attributes
        type_ = op.results[0].type if op.results else Type("void")
        if reason := _lack(op):
            raise Uncompilable(reason)
        if how and isinstance(how[0], CachePolicy):
            how = (builder.get_cache_policy(*how[0].arguments), *how[1:])
        match name:
            case "constant" if how[0] == 0:
                return builder.get_null_value(self.type_of(type_))
            case "constant":
                return getattr(builder, f"get_{type_.element}")(*how)
            case "make_range":
                return builder.create_make_range(self.type_of(type_), *how, how[0] + type_.numel)
            case "splat":
                return builder.create_splat(self.type_of(type_), *operands)
            case "broadcast" | "reshape":
                how = (list(type_.shape), *how)
            case "histogram":
                return builder.create_histogram(operands[0], type_.numel, [*operands, None][1])
            case "dot":
                how = (*how, 0)
            case "load" | "store" if len(operands) == 3:
                name = f"masked_{name}"
            case "atomic_rmw":
                return builder.create_atomic_rmw(how[0], *operands, *how[1:])
            case "print":
                return builder.create_print(*how[:2], operands, how[2])
            case "libdevice":
                symbol = _SYMBOLS.get(how[0], f"__nv_{how[0]}{'f' * (type_.itemsize == 4)}")
                result = self.type_of(type_)
                return builder.create_extern_elementwise("", "", symbol, operands, result, True)
            case "fp_to_fp" if not how:
                narrows = type_.itemsize < op.operands[0].type.itemsize
                how = (self.type_of(type_), ir.ROUNDING_MODE.RTNE if narrows else None)
            case _ if name in CASTS:
                how = (self.type_of(type_), *how)
        return getattr(builder, f"create_{name}")(*operands, *how)

    @contextlib.contextmanager
    def _elsewhere(self) -> Iterator[None]:
        point = self._builder.get_insertion_point()
        yield
        self._builder.restore_insertion_point(point)

    def _new_block(self, region: Any, block: Block) -> Any:
        types = [self.type_of(value.type) for value in block.arguments]
        target = self._builder.create_block_with_parent(region, types)
        self._builder.set_insertion_point_to_start(target)
        return target

    def _fill_given(self, block: Block, target: Any) -> None:
        """MLIR has ended the target already, if it yields nothing."""
        self._builder.set_insertion_point_to_start(target)
        if yields := self.fill(block, target):
            self._builder.create_yield_op(yields)

    def _with_regions(self, op: Op, operands: list[Any]) -> Any:
        builder, first = self._builder, op.regions[0]
        types = [self.type_of(result.type) for result in op.results]
        if op.name == "if":
            made = builder.create_if_op(types, *operands, True)
            with self._elsewhere():
                self._fill_given(first, made.get_then_block())
                self._fill_given(op.regions[1], made.get_else_block())
        elif op.name == "for":
            made = builder.create_for_op(*operands[:3], operands[3:])
            for name, number in op.attributes[0].items():
                if number is not None:
                    made.set_attr(name, builder.get_int32_attr(number))
            with self._elsewhere():
                self._fill_given(first, made.get_body(0))
        elif op.name == "while":
            made = builder.create_while_op(types, operands)
            with self._elsewhere():
                (condition,) = self.fill(first, self._new_block(made.get_before(), first))
                builder.create_condition_op(condition, [self._made[x] for x in first.arguments])
                body = self._new_block(made.get_after(), op.regions[1])
                builder.create_yield_op(self.fill(op.regions[1], body))
        else:
            made = getattr(builder, f"create_{op.name}")(operands, *op.attributes)
            with self._elsewhere():
                combined = self.fill(first, self._new_block(made.get_region(0), first))
                getattr(builder, f"create_{op.name}_ret")(*combined)
        return made


def _lack(op: Op) -> str | None:
    """What the compiler would crash on, or get wrong."""
    if op.name == "sort":
        return "has no sort of this kind"
    if op.name in ("atomic_rmw", "atomic_cas"):
        type_ = op.results[0].type
        adds_halves = op.name == "atomic_rmw" and op.attributes[0].name == "FADD"
        if type_.itemsize < (2 if adds_halves else 4):
            return f"lacks this atomic operation on {type_.element}"
    if op.name == "dot":
        type_ = op.operands[0].type
        if type_.itemsize < 4 and type_.shape[-1] * type_.itemsize < 32:
            return f"needs a longer inner axis than {type_.shape[-1]} in a dot of {type_.element}"
    if op.results and op.results[0].type.element.startswith("fp8"):
        is_zero = op.name == "constant" and op.attributes[0] == 0
        if op.name in ("fadd", "fsub", "fmul", "fdiv", "frem", "constant") and not is_zero:
            return "has no arithmetic on float8"
    return None
