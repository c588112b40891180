"""A kernel for one signature: typed operations on blocks, with structured control flow.

An operation has the name of the method of Triton's builder that makes it, less `create_`. As there,
integers have no sign, and operands have been broadcast to one shape.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

ACCESSES = ("load", "store", "atomic_rmw", "atomic_cas")
# These move or repeat their operand's elements.
VIEWS = ("splat", "unsplat", "broadcast", "expand_dims", "reshape", "trans")
_EFFECTS = (*ACCESSES[1:], "print", "assert", "assume", "barrier", "if", "for", "while")
_BYTES = {"int16": 2, "fp16": 2, "bf16": 2, "int32": 4, "fp32": 4, "int64": 8, "fp64": 8}


class Type(NamedTuple):
    element: str  # Triton's name for it, after a `*` for each level of pointers.
    shape: tuple[int, ...] = ()

    @property
    def is_pointer(self) -> bool:
        return self.element[0] == "*"

    @property
    def is_float(self) -> bool:
        return self.element[0] in "fb"

    @property
    def pointee(self) -> "Type":
        return Type(self.element[1:], self.shape)

    @property
    def itemsize(self) -> int:
        return 8 if self.is_pointer else _BYTES.get(self.element, 1)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """Calls from a frame at this line, which tracebacks and warnings then point at."""
        code = _CALLER.replace(
            co_filename=self.file, co_firstlineno=self.number, co_name=self.function
        )
        FunctionType(code, {"__name__": self.function})(function, arguments)


# Without columns, which a traceback would underline in the kernel's line.
_CALLER = (lambda function, arguments: function(*arguments)).__code__
if hasattr(_CALLER, "co_positions"):
    _CALLER = _CALLER.replace(co_linetable=b"\xe8\x00" * (len(_CALLER.co_code) // 2))


class Value:
    __slots__ = ("hints", "op", "type")

    def __init__(self, type_: Type, op: "Op | None" = None) -> None:
        self.type = type_
        self.op = op  # None for a block's argument.
        self.hints: dict[str, list[int]] = {}


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    attributes: tuple[Any, ...]
    line: Line
    results: list[Value] = field(default_factory=list)
    regions: list["Block"] = field(default_factory=list)

    def uses(self) -> set[Value]:
        """Its operands, and what its regions take from outside."""
        return set(self.operands).union(*(region.captures() for region in self.regions))


@dataclass(eq=False)
class Block:
    """A kernel's body, or a region of an operation.

    | Operation | Operands | Regions, as arguments -> yields |
    | if | condition | () -> results, twice |
    | for | start, end, step, carried | (index, carried) -> carried |
    | while | carried | carried -> condition, then carried -> carried |
    | reduce, scan | blocks | (left, right) -> combined, on scalars |
    """

    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def captures(self) -> set[Value]:
        used = set(self.yields).union(*(op.uses() for op in self.ops))
        return used.difference(self.arguments, *(op.results for op in self.ops))

    def prune(self) -> None:
        """Drops the operations that nothing depends on."""
        needed, kept = set(self.yields), []
        for op in reversed(self.ops):
            if op.name in _EFFECTS or not needed.isdisjoint(op.results):
                for region in op.regions:
                    region.prune()
                needed |= op.uses()
                kept.append(op)
        self.ops = kept[::-1]

    def last_uses(self) -> list[list[Value]]:
        """For each operation, the values of this block that nothing needs after it."""
        own = set(self.arguments).union(*(op.results for op in self.ops)).difference(self.yields)
        ends = []
        for op in reversed(self.ops):
            ends.append([value for value in (*op.uses(), *op.results) if value in own])
            own.difference_update(ends[-1])
        return ends[::-1]

    def arg(self, index: int) -> Value:
        return self.arguments[index]


def flows(op: Op) -> Iterator[tuple[Sequence[Value], Value]]:
    """Each value that the operation defines, after those from which it gets its elements."""
    if op.name == "if":
        for *sources, result in zip(*(r.yields for r in op.regions), op.results, strict=True):
            yield sources, result
    elif op.name in ("for", "while"):
        count = len(op.results)
        for index, result in enumerate(op.results, -count):
            sources = [op.operands[index], op.regions[-1].yields[index]]
            for target in (*(region.arguments[index] for region in op.regions), result):
                yield sources, target
    else:
        for result in op.results:
            yield op.operands, result


@dataclass(eq=False)
class Program:
    name: str
    line: Line
    body: Block
    # For each of the body's arguments: its name, and its place among the launch's arguments.
    parameters: list[tuple[str, tuple[int, ...]]]

    def largest_block(self) -> int:
        return max((v.type.numel for op in self.body.walk() for v in op.results), default=1)
