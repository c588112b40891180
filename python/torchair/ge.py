"""The vocabulary of converters. It lets them be defined, and they are never run."""

from collections.abc import Callable
from typing import NoReturn

from torch_npu.npu._hardware import _refused

__all__ = ["Cast", "Clone", "Const", "Tensor", "TensorSpec", "custom_op"]


class Tensor:
    """A value in a graph of Ascend's graph engine."""


class TensorSpec:
    """The shape and dtype of one."""


def _node(name: str) -> Callable[..., NoReturn]:
    return _refused(f"torchair.ge.{name}")


Cast, Clone, Const, custom_op = map(_node, ("Cast", "Clone", "Const", "custom_op"))
