"""Branches and loops. Where programs disagree, each way is taken with those that go there."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_npu._triton.host import slices
from torch_npu._triton.host.batch import Batch
from torch_npu._triton.host.formats import Array
from torch_npu._triton.program import Op, Type, Value

# What each value holds. Under BATCH is the batch.
Frame = dict[Value, Any]
BATCH = Value(Type("void"))
# Runs a region with these arguments, and gives what it yields.
Run = Callable[[Frame, Sequence[Array]], list[Array]]


def _rows(x: Array, chosen: Array) -> Array:
    return x if len(x) == 1 else x[chosen]


def _merged(parts: Sequence[tuple[Array, Sequence[Array]]], count: int) -> list[Array]:
    """From the values of several groups of programs, each after those programs' rows."""
    results = []
    for arrays in zip(*(values for _, values in parts), strict=True):
        shape = np.broadcast_shapes(*(array.shape[1:] for array in arrays))
        results.append(np.empty((count, *shape), arrays[0].dtype))
        for (rows, _), array in zip(parts, arrays, strict=True):
            results[-1][rows] = array
    return results


class Control:
    """One operation. Its methods take the frame, then its operands."""

    def __init__(self, op: Op, regions: Sequence[Run]) -> None:
        self._op, self._regions = op, regions
        self._captures = set().union(*(region.captures() for region in op.regions))
        self._filled = slices.filled_in_place(op) if op.name == "for" else {}

    def _narrowed(self, frame: Frame, chosen: Array) -> Frame:
        part: Frame = {value: _rows(frame[value], chosen) for value in self._captures}
        part[BATCH] = Batch(frame[BATCH].launch, frame[BATCH].programs[chosen])
        return part

    def branch(self, frame: Frame, condition: Array) -> list[Array]:
        taken = np.count_nonzero(condition)
        if taken in (0, len(condition)):
            return self._regions[0 if taken else 1](frame, ())
        ways = zip(self._regions, self._op.regions, (condition, ~condition), strict=True)
        parts = [
            (chosen, run(self._narrowed(frame, chosen), ()))
            for run, region, chosen in ways
            if region.ops or region.yields
        ]
        return _merged(parts, len(condition))

    def count(self, frame: Frame, start: Array, end: Array, step: Array, *carried: Array) -> Any:
        if step.min() <= 0:
            self._op.line.call(fail, f"A loop's step must be positive, got {step.min()}")
        (body,) = self._regions
        trips = (end.astype(np.int64) - start + step - 1) // step

        def iterate(frame: Frame, state: Sequence[Array]) -> list[Array]:
            left, index, step, *values = state
            return [left - 1, index + step, step, *body(frame, [index, *values])]

        state = [trips, start, step, *carried]
        for position, insertion in self._filled.items():
            state[3 + position] = slices.own_copy(insertion, frame[BATCH], carried[position])
        return self._repeat(frame, state, 3, lambda _, state: state[0] > 0, iterate)

    def repeat(self, frame: Frame, *carried: Array) -> list[Array]:
        test, body = self._regions
        return self._repeat(frame, list(carried), 0, lambda *given: test(*given)[0], body)

    def _repeat(
        self,
        frame: Frame,
        state: list[Array],
        hidden: int,
        test: Callable[[Frame, Sequence[Array]], Array],
        body: Run,
    ) -> list[Array]:
        """The first `hidden` arrays of the state are no results."""
        count = len(frame[BATCH].programs)
        rows, finished = np.arange(count), []
        while remaining := np.count_nonzero(goes_on := test(frame, state)):
            if remaining < len(goes_on):
                finished.append((rows[~goes_on], [_rows(x, ~goes_on) for x in state[hidden:]]))
                frame, rows = self._narrowed(frame, goes_on), rows[goes_on]
                state = [_rows(x, goes_on) for x in state]
            state = body(frame, state)
        return _merged([*finished, (rows, state[hidden:])], count) if finished else state[hidden:]


def fail(message: str) -> None:
    raise RuntimeError(message)
