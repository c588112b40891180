"""Patches that answer by who is asking. On a GPU, PyTorch's compilers need the real CUDA."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch

from torch_npu._patches import Patch

PATCH = Patch("transfer_to_npu was imported: PyTorch has no way to rename a device.")

_OURS = ("torch_npu", "anynpu")
_KEEP_REAL_CLASSES = tuple(
    f"{module}."
    for module in (
        *_OURS,
        "triton",
        "torch.cuda",
        "torch._inductor",
        "torch._dynamo.device_interface",
        # These compare the program's classes with CUDA's, and would take npu's for them.
        "torch._dynamo.variables.ctx_manager",
        "torch._dynamo.variables.torch",
        "torch._dynamo.variables.user_defined",
    )
)


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__', '')}."


def _runs_user_code(frame: FrameType) -> bool:
    """Dynamo makes the user's calls for them, to fold constants and to learn shapes."""
    module = _module_of(frame)
    evaluating = module == "torch._dynamo.utils." and frame.f_code.co_name == "run_node"
    return evaluating or module.startswith("torch._dynamo.variables.")


def is_program(frame: FrameType) -> bool:
    """Outside PyTorch, which knows npu by its own name and asks about CUDA for CUDA's sake."""
    package = _module_of(frame).partition(".")[0]
    return package not in ("torch", "triton", *_OURS) or _runs_user_code(frame)


def passes_on_arguments(frame: FrameType) -> bool:
    """Also PyTorch's public modules: `nn.Linear(device="cuda")` gives its device to a factory."""
    module = _module_of(frame)
    private = module.startswith(("torch._", "torch.cuda.", "torch.utils._device."))
    return is_program(frame) or (module.startswith("torch.") and not private)


def function(real: Callable[..., Any], for_program: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_program(sys._getframe(1)):
            return for_program(*args, **kwargs)
        return real(*args, **kwargs)

    return call


def attributes(module: ModuleType, replacements: dict[str, Callable[[], object]]) -> None:
    """For classes and other objects, which cannot choose when they are called.

    Dynamo's guards must find the same object from whatever frame they run under, so only a few
    modules keep the real one.
    """

    def chooser(name: str, replacement: Callable[[], object]) -> property:
        def get(owner: ModuleType) -> object:
            if name in vars(owner) and _module_of(sys._getframe(1)).startswith(_KEEP_REAL_CLASSES):
                return vars(owner)[name]
            return replacement()

        return property(get, lambda owner, value: vars(owner).update({name: value}))

    choosers = {name: chooser(name, replacement) for name, replacement in replacements.items()}
    PATCH.set(module, __class__=type("module", (type(module),), choosers))


def constructor(real: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> type:
    """A stand-in for a built-in class, whose calls go through `wrap` and give real instances."""

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return cls.__subclasscheck__(type(instance))

        def __subclasscheck__(cls, subclass: type) -> bool:
            return type.__subclasscheck__(real if cls is stand_in else cls, subclass)

    def create(cls: type, *args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs) if cls is stand_in else real.__new__(cls, *args, **kwargs)

    stand_in: type = Meta(real.__name__, (real,), {"__new__": wrap(create), "__module__": "torch"})
    return stand_in
