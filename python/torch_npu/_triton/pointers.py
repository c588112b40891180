"""Which of a kernel's arguments its pointers lead into."""

from collections import defaultdict

from torch_npu._triton.program import ACCESSES, Op, Program, Value, flows

ANYWHERE = -1  # The origin of a pointer that was made from an integer.


def origins(program: Program) -> dict[Op, set[int]]:
    """For each access to memory, the positions of the arguments that it may reach."""
    found: defaultdict[Value, set[int]] = defaultdict(set)
    for position, argument in enumerate(program.body.arguments):
        if argument.type.is_pointer:
            found[argument].add(position)
    edges = []
    for op in program.body.walk():
        for sources, target in flows(op):
            if target.type.is_pointer and op.name in ("int_to_ptr", "load"):
                found[target].add(ANYWHERE)
            elif target.type.is_pointer:
                edges += [(found[source], found[target]) for source in sources]
    while growing := [(given, known) for given, known in edges if not given <= known]:
        for given, known in growing:
            known.update(given)
    return {op: found[op.operands[0]] for op in program.body.walk() if op.name in ACCESSES}


def reads_and_writes(program: Program) -> tuple[set[int], set[int]]:
    reads: set[int] = set()
    writes: set[int] = set()
    for op, positions in origins(program).items():
        (reads if op.name == "load" else writes).update(positions - {ANYWHERE})
    return reads, writes
