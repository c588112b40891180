"""Warnings that point at the user's own line. The native code's arrive here too."""

import functools
import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

_OUR_PACKAGES = ("torch", "torch_npu", "anynpu", "npugraph_ex", "torchair")


def should_warn() -> bool:
    variable = os.environ.get("TORCH_NPU_WARNING_DISABLE")
    return (variable or os.environ.get("TORCH_NPU_DISABLED_WARNING")) != "1"


def _frames_outside_pytorch() -> Iterator[tuple[int, FrameType]]:
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _OUR_PACKAGES:
            yield depth, frame
        frame, depth = frame.f_back, depth + 1


def user_frames(count: int) -> list[tuple[str, int, str]]:
    """File, line and function of the innermost frames that are not PyTorch's or ours."""
    return [
        (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        for _, frame in itertools.islice(_frames_outside_pytorch(), count)
    ]


def warn(message: str) -> None:
    if should_warn():
        depth, _ = next(_frames_outside_pytorch(), (1, None))
        warnings.warn(message, stacklevel=depth)


@functools.cache
def warn_no_effect(name: str) -> None:
    """For calls that only mean something on silicon. Warns once for each."""
    warn(f"{name} has no effect under anynpu: it needs Ascend hardware.")
