"""Triton's entry point, for a program that uses the dialect before it has imported PyTorch.

Triton imports `compiler` and `driver` from here. They only hold the back end's place, and load
nothing: `torch_npu._triton` takes over as soon as `torch_npu` is imported.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Its import loads these modules, so it must not start in the middle of one.
import triton  # noqa: F401

_ADDED = ("triton.language.extra.cann", "triton.runtime.libentry")


class _FromTorchNpu(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _ADDED and "torch_npu" not in sys.modules else None

    def exec_module(self, module: ModuleType) -> None:
        """An import gives what is in `sys.modules` after this."""
        importlib.import_module("torch_npu")


sys.meta_path.append(_FromTorchNpu())
