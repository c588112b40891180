"""Tells Ascend's graph engine how to schedule a part of a graph, which changes no value.

Here the operators of a graph run in the order of the program, on the caller's stream.
"""

import contextlib
from collections.abc import Iterator

import torch

from torch_npu.npu.npugraph_ex.scope import limit_core_num

__all__ = [
    "limit_core_num",
    "npu_stream_switch",
    "npu_wait_tensor",
    "op_never_timeout",
    "super_kernel",
]


@contextlib.contextmanager
def npu_stream_switch(
    stream_tag: str, stream_priority: int = 0, enable_inner_parallel: bool = True
) -> Iterator[None]:
    yield


def npu_wait_tensor(self: torch.Tensor, dependency: torch.Tensor) -> torch.Tensor:
    return self


@contextlib.contextmanager
def super_kernel(scope: str, options: str = "") -> Iterator[None]:
    yield


@contextlib.contextmanager
def op_never_timeout(enable: bool = True) -> Iterator[None]:
    yield
