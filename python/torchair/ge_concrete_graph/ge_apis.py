"""Has a function for each node of Ascend's graph engine. Only converters call them."""

from collections.abc import Callable
from typing import NoReturn

from torchair import ge


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return ge._node(name)
