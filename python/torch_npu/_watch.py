"""Switches the native sanitizer on while anyone wants its findings."""

import atexit
import functools
from collections.abc import Callable
from typing import Any

import torch

from anynpu._check.findings import Finding
from torch_npu import _C
from torch_npu._patches import Patch

Receiver = Callable[[Finding], None]

# The ways to a CPU tensor's bytes that bypass the dispatcher: whether each reads them at once, and
# whether it hands out a pointer.
_RAW_METHODS = {
    "tolist": (True, False),
    "__reduce_ex__": (True, False),
    "numpy": (True, True),
    "__dlpack__": (True, True),
    "data_ptr": (False, True),
}

_receivers: dict[Receiver, bool] = {}  # Whether it collects.
_patches: list[Patch] = []


def start(receive: Receiver, collects: bool) -> None:
    """One that collects gets the chip rules too, and while there is one, the others get nothing."""
    if not _receivers:
        _C._set_sanitizer_enabled(True)
        patch = Patch("These methods reach a tensor's bytes without the dispatcher.")
        watched = {name: _watched(name, *uses) for name, uses in _RAW_METHODS.items()}
        _patches.append(patch.set(torch.Tensor, **watched))
    _receivers[receive] = collects
    _C._set_listener(_deliver, any(_receivers.values()))


def stop(receive: Receiver) -> None:
    if _receivers.pop(receive, None) is None:
        return
    _C._set_listener(_deliver if _receivers else None, any(_receivers.values()))
    if not _receivers:
        _C._set_sanitizer_enabled(False)
        _patches.pop().undo()


def _deliver(finding: Finding) -> None:
    collectors = [receive for receive, collects in _receivers.items() if collects]
    for receive in collectors or list(_receivers):
        receive(finding)


def _watched(name: str, reads: bool, exposes: bool) -> Callable[..., Any]:
    method = getattr(torch.Tensor, name)
    label = "pickling" if name == "__reduce_ex__" else f"Tensor.{name}"

    def watched(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if reads:
            _C._trace_host_read(label, self, exposes)  # An array may be used in part.
        result = method(self, *args, **kwargs)
        if exposes:
            _C._note_exposed(self)
        return result

    # After a graph break, Dynamo would try to compile this function.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(watched.__code__, frames._FrameExecStrategy(skip, skip))
    return functools.wraps(method)(watched)


@atexit.register
def _stop_all() -> None:
    """What the interpreter frees as it shuts down is never used again."""
    for receive in list(_receivers):
        stop(receive)
