"""Stands in for the Ascend C extensions that vllm-ascend imports, which only a chip can run.

Nothing else in anynpu knows of this client, and none of its Python code is changed.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

_EXTENSION = "vllm_ascend.vllm_ascend_C"
# The kernels of linear attention, which the client imports for every model.
_FLA = ("fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc")


def _refusal(name: str) -> Callable[..., NoReturn]:
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(f"fla_npu's {name} is an Ascend C kernel: anynpu cannot run it")

    return refuse


class _StandIns(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        # Other libraries take the presence of fla_npu as a sign that they may call it.
        if name == _EXTENSION or (name in _FLA and "vllm_ascend" in sys.modules):
            return ModuleSpec(name, self, origin="anynpu", is_package=name in _FLA[:-1])
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _EXTENSION:
            importlib.import_module("anynpu._vllm_ascend.operators").register()
        elif module.__name__ == _FLA[-1]:
            vars(module)["__getattr__"] = _refusal


def install() -> None:
    sys.meta_path.insert(0, _StandIns())
