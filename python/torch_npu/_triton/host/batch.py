"""The programs of a launch that are running together."""

import functools
from dataclasses import dataclass

import numpy as np

from torch_npu import _C
from torch_npu._triton.host.formats import Array
from torch_npu._triton.host.regions import Allocations, Region
from torch_npu._triton.program import Op


@dataclass
class Launch:
    name: str
    grid: tuple[int, int, int]
    regions: dict[int, Region]  # By the argument's position.

    @functools.cached_property
    def allocations(self) -> Allocations:
        return Allocations()


@dataclass
class Batch:
    launch: Launch
    programs: Array  # Their numbers, with the grid's first axis counting fastest.

    def ids(self, axis: int) -> Array:
        x, y, _ = grid = self.launch.grid
        if grid[axis] == 1:
            return np.zeros(1, np.int32)
        ids: Array = self.programs // (1, x, x * y)[axis] % grid[axis]
        return ids.astype(np.int32)

    def place(self, row: int) -> tuple[int, ...]:
        """The program of an array's row."""
        indices = np.unravel_index(self.programs[row], self.launch.grid, order="F")
        return tuple(map(int, indices))

    def refuse_access(self, op: Op, row: int, deed: str) -> None:
        """Returns only if the rule is not enforced."""
        detail = f"{self.launch.name}: program {self.place(row)} {deed}"
        op.line.call(_C._refuse, "triton-bounds", detail)
