"""Holds kernels to the chip's limits."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from torch_npu import _C
from torch_npu._triton.program import VIEWS, Block, Op, Program, Value, flows

MAX_PROGRAMS = 65535
_Counted = dict[Value, int]  # The bytes that each block takes.


def buffer_bytes() -> int:
    """The size of a vector core's on-chip buffer."""
    return (256 if _C._chip().family == "950" else 192) * 1024


def refuse_grid(name: str, grid: tuple[int, int, int]) -> None:
    """For one of more than MAX_PROGRAMS."""
    if os.environ.get("TRITON_ALL_BLOCKS_PARALLEL", "").lower() not in ("1", "true"):
        count = grid[0] * grid[1] * grid[2]
        detail = f"{name}: the grid {grid} has {count} programs, but coreDim is at most 65535"
        _C._refuse("triton-grid", detail)


def check_kernel(program: Program, types: Sequence[Any], double_buffered: bool) -> None:
    """`types` has Triton's name for the type of each of the program's parameters."""
    for (name, _), type_ in zip(program.parameters, types, strict=True):
        if type_.lstrip("*k") in ("u16", "u32", "u64") and type_[0] == "*":
            detail = f"{program.name}: `{name}` is a tensor of uint{type_[-2:]}"
            program.line.call(_C._refuse, "triton-unsigned", detail)

    sizes = _sizes(program.body, double_buffered)
    op, live = max(
        _live(program.body, sizes, set()),
        key=lambda at: _total(at[1], sizes),
        default=(None, set()),
    )
    if op is not None and (total := _total(live, sizes)) > buffer_bytes():
        blocks = sorted(((sizes[value], _describe(value, sizes)) for value in live), reverse=True)
        op.line.call(
            _C._refuse,
            "triton-buffer",
            f"{program.name}: at this line its blocks take about {total / 1024:g} KiB of the "
            f"{buffer_bytes() // 1024} KiB on chip: {'; '.join(text for _, text in blocks)}",
        )


def _total(values: set[Value], sizes: _Counted) -> int:
    return sum(sizes[value] for value in values)


def _describe(value: Value, sizes: _Counted) -> str:
    type_ = value.type
    origin = f"from line {value.op.line.number}" if value.op else "carried by a loop"
    twice = ", double-buffered" if sizes[value] > type_.numel * type_.itemsize else ""
    return f"{sizes[value] / 1024:g} KiB for {type_.element}{list(type_.shape)} {origin}{twice}"


def _sizes(body: Block, double_buffered: bool) -> _Counted:
    """Counts the blocks that hold data. Addresses and masks become strides and bounds on the chip,
    and what is loaded for a matrix product goes to the cube's own buffers."""
    ops = list(body.walk())
    on_cube = {operand for op in ops if op.name == "dot" for operand in (*op.operands, *op.results)}
    for op in reversed(ops):
        if op.name in VIEWS and op.results[0] in on_cube:
            on_cube.add(op.operands[0])
    data = {op.results[0] for op in ops if op.name in ("load", "dot") and op.results[0].type.shape}
    edges = [flow for op in ops for flow in flows(op) if flow[1].type.shape]
    while more := {to for sources, to in edges if to not in data and not data.isdisjoint(sources)}:
        data |= more
        for sources, to in edges:  # In the program's order, so that few rounds are needed.
            if not data.isdisjoint(sources):
                data.add(to)
    looped = {op for loop in ops if loop.name == "for" for op in loop.regions[0].walk()}
    return {
        value: value.type.numel * value.type.itemsize * copies
        for value in data - on_cube
        if not value.type.is_pointer and value.type.element != "int1"
        if not (value.op and value.op.name in ("broadcast", "splat"))
        for is_fed in [double_buffered and value.op in looped and value.op.name == "load"]
        for copies in [2 if is_fed else 1]
    }


def _live(block: Block, sizes: _Counted, outer: set[Value]) -> Iterator[tuple[Op, set[Value]]]:
    """After each operation. Its result may take the place of an operand that dies there."""
    live = outer | {value for value in block.arguments if value in sizes}
    for op, dead in zip(block.ops, block.last_uses(), strict=True):
        captured = set().union(*(region.captures() for region in op.regions))
        for region in op.regions:
            yield from _live(region, sizes, live - (set(dead) - captured))
        live = (live | {value for value in op.results if value in sizes}) - set(dead)
        yield op, live
