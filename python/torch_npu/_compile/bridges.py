"""Operators through which Inductor's code calls those that need npu tensors.

A bridge has its target's schema and takes the engine's tensors. Its name says all that its kernel
depends on, so code in Inductor's cache stays right in another process.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.node import _side_effectful_functions

from torch_npu import _C
from torch_npu._compile.engine import engine_device, relabel

_library = torch.library.Library("anynpu_bridge", "FRAGMENT")
_bridges: dict[str, OpOverload] = {}
_devices: dict[OpOverload, int] = {}

_TAGS = (torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape)


def device_of(op: object) -> int | None:
    """The npu device that a bridge leads to. None for any other operator."""
    return _devices.get(op) if isinstance(op, OpOverload) else None


def bridge(op: OpOverload, device: int, on_cpu: Collection[str]) -> OpOverload:
    """`on_cpu` names the arguments that are CPU tensors to the user too."""
    schema = op._schema
    positions = [i for i, argument in enumerate(schema.arguments) if argument.name in on_cpu]
    parts = [*schema.name.split("::"), schema.overload_name, f"on{device}"]
    parts += [f"cpu{i}" for i in positions]
    name = "_".join(filter(None, parts))
    if name not in _bridges:
        text = str(schema)
        tags = [torch.Tag.needs_exact_strides, *(tag for tag in op.tags if tag in _TAGS)]
        _library.define(name + text[text.index("(") :], tags=tags)
        _C._register_bridge(name, schema.name, schema.overload_name, device, positions)
        made = _bridges[name] = getattr(torch.ops.anynpu_bridge, name).default
        _devices[made] = device
        _register_fake(made, op, device, frozenset(on_cpu))
        if op in _side_effectful_functions:
            _side_effectful_functions.add(made)
    return _bridges[name]


def _register_fake(made: OpOverload, op: OpOverload, device: int, on_cpu: frozenset[str]) -> None:
    engine, npu = engine_device(device), torch.device("npu", device)
    names = [argument.name for argument in op._schema.arguments]

    def reclaim(name: str, value: Any) -> Any:
        return value if name in on_cpu else relabel(value, engine.type, npu)

    def fake(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: reclaim(name, value) for name, value in kwargs.items()}
        return relabel(op(*map(reclaim, names, args), **keywords), "npu", engine)

    torch.library.register_fake(made, fake, lib=_library)
