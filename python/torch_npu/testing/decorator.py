"""Turns one test method into one for each dtype and format."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Test = TypeVar("_Test", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

# What a parameter's name must contain, and the attribute that holds its values.
_AXES = {"dtype": "dtypes", "format": "formats"}


def _tag(attribute: str, values: tuple[object, ...]) -> Callable[[_Test], _Test]:
    def decorate(test: _Test) -> _Test:
        setattr(test, attribute, values)
        return test

    return decorate


def Dtypes(*dtypes: torch.dtype) -> Callable[[_Test], _Test]:
    return _tag(_AXES["dtype"], dtypes)


def Formats(*formats: int) -> Callable[[_Test], _Test]:
    return _tag(_AXES["format"], formats)


def _bound(test: Callable[..., Any], chosen: dict[str, object]) -> Callable[..., Any]:
    arguments: dict[str, object] = {}
    for parameter in inspect.signature(test).parameters:
        for axis, value in chosen.items():
            if axis in parameter:
                arguments[parameter] = value
        if parameter == "device":
            arguments[parameter] = "npu"

    @functools.wraps(test)
    def run(self: object) -> Any:
        return test(self, **arguments)

    return run


def instantiate_tests(cls: _Class) -> _Class:
    """Replaces each tagged method by `name[_float32][_29]`, one for each combination."""
    for name, test in list(vars(cls).items()):
        if not (name.startswith("test") and callable(test)):
            continue
        axes = {axis: getattr(test, tag) for axis, tag in _AXES.items() if hasattr(test, tag)}
        delattr(cls, name)
        for values in itertools.product(*axes.values()):
            suffixes = [str(value).removeprefix("torch.") for value in values]
            setattr(
                cls, "_".join([name, *suffixes]), _bound(test, dict(zip(axes, values, strict=True)))
            )
    return cls
