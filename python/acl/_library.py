"""Calls into libascendcl, which is loaded on first use."""

import ctypes
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

from anynpu import _cann


@functools.cache
def function(name: str, result: Any) -> Any:
    found = ctypes.CDLL(str(_cann.home() / "lib64/libascendcl.so"))[name]
    found.restype = result
    return found


@dataclasses.dataclass(frozen=True)
class Out:
    """A parameter through which the C function gives a result."""

    kind: Any


def bind(name: str, *parameters: Any) -> Callable[..., Any]:
    """The C function with these parameters, as one that takes integers."""
    inputs = sum(not isinstance(parameter, Out) for parameter in parameters)

    def call(*values: int) -> Any:
        if len(values) != inputs:
            raise TypeError(f"{name} takes {inputs} arguments, got {len(values)}")
        given = iter(values)
        results, arguments = [], []
        for parameter in parameters:
            if isinstance(parameter, Out):
                results.append(parameter.kind())
                arguments.append(ctypes.byref(results[-1]))
            else:
                arguments.append(_converted(name, parameter, next(given)))
        status = function(name, ctypes.c_int)(*arguments)
        return (*(result.value for result in results), status) if results else status

    call.__doc__ = f"Calls `{name}`."
    return call


def _converted(name: str, kind: Any, value: int) -> Any:
    """ctypes would drop the bits that do not fit."""
    converted = kind(operator.index(value))
    if converted.value != value:
        raise OverflowError(f"{name}: {value} does not fit a {kind.__name__.removeprefix('c_')}")
    return converted
