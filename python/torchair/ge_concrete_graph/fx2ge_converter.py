"""A compiled graph calls an operator's own kernel here, so converters are accepted and not run."""

from collections.abc import Callable
from typing import TypeVar

_Converter = TypeVar("_Converter")


def register_fx_node_ge_converter(aten_op: object) -> Callable[[_Converter], _Converter]:
    return lambda converter: converter
