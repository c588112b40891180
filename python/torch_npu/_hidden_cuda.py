"""Hides the GPU behind the cuda engine from everyone but PyTorch's compilers."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

import torch

from torch_npu._patches import Patch

_T = TypeVar("_T")
# These pick a device for the user's tensors, or evaluate the user's own calls.
_ACT_FOR_THE_USER = ("torch.distributed", "torch.nn", "torch._dynamo.variables")


def install() -> None:
    Patch("Libraries that see both accelerators use both, and backward() fails on CUDA.").set(
        torch.cuda,
        is_available=_only_for_pytorch(torch.cuda.is_available, False),
        device_count=_only_for_pytorch(torch.cuda.device_count, 0),
    )
    Patch(
        "Importing torch.cuda._sanitizer starts hooks that would follow the cuda engine's own "
        "work, and swallow any exception that frees a tensor on its way."
    ).set(torch._C, _activate_gpu_trace=lambda: None)


def needs_the_truth(frame: FrameType) -> bool:
    while frame.f_globals.get("__name__") == "torch._utils" and frame.f_back:
        frame = frame.f_back  # Its helpers ask for others.
    caller = frame.f_globals.get("__name__", "")
    inside = caller.partition(".")[0] in ("torch", "triton")
    return inside and not caller.startswith(_ACT_FOR_THE_USER)


def _only_for_pytorch(query: Callable[[], _T], otherwise: _T) -> Callable[[], _T]:
    @functools.wraps(query)
    def answer() -> _T:
        return query() if needs_the_truth(sys._getframe(1)) else otherwise

    return answer
