"""The records of our operators. src/torch/npu_ops/core/record.h explains their fields."""

import dataclasses
import functools

import torch
from torch._ops import OpOverload

from torch_npu import _C


@dataclasses.dataclass(frozen=True)
class Record:
    name: str
    overload: str
    family: str
    summary: str  # Empty for an operator that only others call.
    examples: list[str]
    form: str
    chips: str
    writes: list[str]  # Whether or not the schema says so.
    on_cpu: list[str]
    unsupported: list[str]
    hints: list[str]
    differentiable: list[str]
    differentiable_results: list[str]
    scheme: str
    summed_results: int
    seeded_form: str
    format_form: str
    deprecated: str | None

    @property
    def op(self) -> OpOverload:
        space, _, name = self.name.partition("::")
        packet = getattr(getattr(torch.ops, space), name)
        found: OpOverload = getattr(packet, self.overload or "default")
        return found


@functools.cache
def records() -> list[Record]:
    return [Record(**fields) for fields in _C._operators()]


@functools.cache
def record_of(op: OpOverload) -> Record | None:
    key = op._schema.name, op._schema.overload_name
    return next((one for one in records() if (one.name, one.overload) == key), None)
