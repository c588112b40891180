"""The back end's driver, until `torch_npu` is imported."""

import sys
from typing import Any

from triton.backends.driver import DriverBase


def _real() -> Any:
    """None if the program has not loaded the device, as importing PyTorch does by default."""
    return sys.modules.get("torch_npu._triton.driver")


class Placeholder(DriverBase):  # type: ignore[misc]
    def __new__(cls) -> Any:
        return _real().create()

    @staticmethod
    def is_active() -> bool:
        import torch  # noqa: F401

        return _real() is not None and bool(_real().NPUDriver.is_active())


Placeholder.__abstractmethods__ = frozenset()
