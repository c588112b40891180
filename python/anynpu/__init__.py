"""What anynpu adds to `torch_npu`. Importing this package does not import PyTorch."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name == "ops":
        return importlib.import_module(".ops", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
