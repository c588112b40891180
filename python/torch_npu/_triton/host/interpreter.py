"""Turns a `Program` into steps on arrays, once, and runs them for each launch."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_npu._triton import pointers
from torch_npu._triton.host import blocks, elementwise, formats, slices
from torch_npu._triton.host.addresses import split_addresses
from torch_npu._triton.host.batch import Batch, Launch
from torch_npu._triton.host.control import BATCH, Control, Frame, Run, fail
from torch_npu._triton.host.elementwise import Function
from torch_npu._triton.host.formats import Array
from torch_npu._triton.host.memory import Access
from torch_npu._triton.host.regions import Region
from torch_npu._triton.program import ACCESSES, Block, Op, Program, Type, Value

_BATCH_ELEMENTS = 1 << 17  # Of one array: enough to hide numpy's overhead, and still in the cache.
_FRAME = Value(Type("void"))


class Interpreter:
    """Takes the program over."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._origins = pointers.origins(program)
        self._batch_size = max(_BATCH_ELEMENTS // program.largest_block(), 1)
        if _waits_for_others(program.body):
            self._batch_size = 1
        split_addresses(program.body)
        self._used = {v for op in program.body.walk() for v in op.operands}
        self._used.update(v for op in program.body.walk() for r in op.regions for v in r.yields)
        loops = [op for op in program.body.walk() if op.name == "for"]
        self._in_place = {op for loop in loops for op in slices.filled_in_place(loop).values()}
        self._recasts = any(
            op.name == "bitcast" and op.results[0].type.is_pointer for op in program.body.walk()
        )
        with np.errstate(all="ignore"):
            self._run = self._plan(program.body)

    def __call__(self, grid: tuple[int, int, int], arguments: Sequence[Any]) -> None:
        """Takes a tensor for each pointer. The device's earlier work must be done."""
        program, regions, values = self._program, {}, []
        with np.errstate(all="ignore"):
            for position, (parameter, given) in enumerate(
                zip(program.body.arguments, arguments, strict=True)
            ):
                if parameter.type.is_pointer:
                    regions[position] = Region.of(program.parameters[position][0], given)
                    values.append(np.array([regions[position].origin], np.int64))
                else:
                    values.append(_scalar(given, parameter.type))
            launch, count = Launch(program.name, grid, regions), grid[0] * grid[1] * grid[2]
            for first in range(0, count, self._batch_size):
                programs = np.arange(first, min(first + self._batch_size, count))
                self._run({BATCH: Batch(launch, programs)}, values)

    def _plan(self, block: Block) -> Run:
        steps = []
        for op, dead in zip(block.ops, block.last_uses(), strict=True):
            function, *context = self._function_of(op)
            single = len(op.results) == 1 and op.name not in ("if", "for", "while")
            takes_frame = context == [_FRAME]
            operands = op.operands if takes_frame else [*context, *op.operands]
            steps.append((function, takes_frame, operands, single, op.results, dead))

        def run(frame: Frame, arguments: Sequence[Array]) -> list[Array]:
            frame.update(zip(block.arguments, arguments, strict=True))
            read = frame.__getitem__
            for function, takes_frame, operands, single, results, dead in steps:
                if single:
                    frame[results[0]] = function(*map(read, operands))
                elif takes_frame:
                    frame.update(zip(results, function(frame, *map(read, operands)), strict=True))
                else:
                    frame.update(zip(results, function(*map(read, operands)), strict=True))
                for value in dead:
                    del frame[value]
            return [*map(read, block.yields)]

        return run

    def _function_of(self, op: Op) -> tuple[Any, ...]:
        """The function, and what it takes before the operands."""
        if op.name in ("if", "for", "while"):
            control = Control(op, [self._plan(region) for region in op.regions])
            methods = {"if": control.branch, "for": control.count, "while": control.repeat}
            return methods[op.name], _FRAME
        if op.name in ("reduce", "scan"):
            make = blocks.reduction if op.name == "reduce" else blocks.scan
            return (make(op, functools.partial(_combine, self._plan(op.regions[0]))),)
        if op.name in ACCESSES:
            return self._access(op), BATCH
        if op in self._in_place:
            return functools.partial(slices.insert_in_place, op), BATCH
        if op.name in _WITH_BATCH:
            return functools.partial(_WITH_BATCH[op.name], op), BATCH
        function = blocks.function_of(op) or elementwise.function_of(op)
        assert function is not None, op.name
        return (function,)

    def _access(self, op: Op) -> Function:
        origins, arguments = self._origins[op], self._program.body.arguments
        size = op.attributes[1].itemsize
        is_aligned = size == 1 or not self._recasts
        is_aligned &= all(arguments[i].type.pointee.itemsize >= size for i in origins if i >= 0)
        access = Access(op, origins, is_aligned)
        if op.name in ("load", "store"):
            return access.load if op.name == "load" else access.store
        return functools.partial(access.atomic, wants_old=op.results[0] in self._used)


def _waits_for_others(body: Block) -> bool:
    """Programs that spin on a lock would wait for ever for one that is in step with them."""
    return any(
        op.name.startswith("atomic") or (op.name == "load" and op.attributes[-1])  # Volatile.
        for loop in body.walk()
        if loop.name == "while"
        for region in loop.regions
        for op in region.walk()
    )


def _scalar(value: Any, type_: Type) -> Array:
    if type_.is_float:
        return formats.rounded(np.array([value], np.float64), type_)
    return np.array([value], np.int64 if value < 0 else np.uint64).astype(formats.dtype_of(type_))


def _combine(run: Run, operands: list[Array]) -> list[Array]:
    """To a region on scalars, each element is like a program."""
    launch = Launch("a combining function", (len(operands[0]), 1, 1), {})
    return run({BATCH: Batch(launch, np.arange(len(operands[0])))}, operands)


def _print(op: Op, batch: Batch, *values: Array) -> tuple[()]:
    prefix, as_hex, signed = op.attributes
    for row in range(len(batch.programs)):
        texts = []
        for x, operand, is_signed in zip(values, op.operands, signed, strict=True):
            shown = formats.spread(x, operand.type.shape, len(batch.programs))[row : row + 1]
            if as_hex or not (is_signed or operand.type.is_float):
                shown = formats.unsigned(formats.encoded(shown, operand.type))
            texts.append(np.array2string(shown[0, ...], formatter={"int": hex} if as_hex else None))
        print(f"pid {batch.place(row)}{prefix}{' '.join(texts)}")
    return ()


def _assert(op: Op, batch: Batch, condition: Array) -> tuple[()]:
    if not condition.all():
        place = batch.place(int((condition == 0).nonzero()[0][0]))
        text = ": ".join([f"an assertion fails in program {place}", *filter(None, op.attributes)])
        op.line.call(fail, f"{batch.launch.name}: {text}")
    return ()


_WITH_BATCH: dict[str, Function] = {
    "get_program_id": lambda op, batch: batch.ids(*op.attributes),
    "get_num_programs": lambda op, batch: np.array([batch.launch.grid[op.attributes[0]]], np.int32),
    "gather": slices.gather,
    "insert_slice": slices.insert,
    "print": _print,
    "assert": _assert,
    "assume": lambda *_: (),
    "barrier": lambda *_: (),
}
