"""Layers and functions. Importing `transfer_to_npu` changes the whole process."""

import importlib
from typing import Any

_PACKAGES = "function", "module"


def __getattr__(name: str) -> Any:
    """The two packages, and the names in them. They are loaded on first use."""
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name == "__all__":
        return [one for package in _PACKAGES for one in __getattr__(package).__all__]
    # An import asks for a submodule as an attribute first.
    if name != "transfer_to_npu" and not name.startswith("_"):
        for package in map(__getattr__, _PACKAGES):
            if name in package.__all__:
                return getattr(package, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
