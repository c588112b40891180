"""torch_npu's options for Inductor."""

import functools
from typing import Any

import torch

from torch_npu._compile.shape_handling import with_gears
from torch_npu._patches import Patch

# Ascend's code generators. Each means the engine's own here.
_GENERATORS = ("default", "mlir", "dvm", "ascendc", "triton_experimental")


def handle_shapes() -> None:
    optimize = torch._dynamo.optimize

    @functools.wraps(optimize)
    def optimize_with_gears(*args: Any, **kwargs: Any) -> Any:
        decorate, backend = optimize(*args, **kwargs), kwargs.get("backend")
        if not isinstance(backend, torch._TorchCompileInductorWrapper):
            return decorate

        def option(name: str) -> Any:
            return backend.config.get(name, getattr(torch._inductor.config, name))

        if not option("enable_shape_handling"):
            return decorate
        if option("shape_handling_dict"):
            raise NotImplementedError("anynpu has no shape_handling_dict, the user's own padding")
        return lambda model: with_gears(decorate(model), option("shape_handling_configs"))

    Patch("Padding must come before Dynamo's guards, where a backend has no say.").set(
        torch._dynamo, optimize=optimize_with_gears
    )


def check(config: Any) -> None:
    if config.npu_backend not in _GENERATORS:
        raise ValueError(f"npu_backend must be one of {_GENERATORS}, got {config.npu_backend!r}")
