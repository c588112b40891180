"""Python functions that run in a stream's order."""

from collections.abc import Callable
from typing import Any

import torch

from torch_npu import _C
from torch_npu.npu import streams
from torch_npu.npu._hardware import _checked
from torch_npu.utils._error_code import ErrCode, pta_error

_subscribed: set[torch.Stream] = set()


def call_in_order(function: Callable[[], object]) -> None:
    """After the current stream's work so far, which the caller waits for; or at each replay."""

    def wait_and_call() -> None:
        streams.current_stream().synchronize()
        function()

    if _C._npu_isCurrentStreamCapturing():
        _C._run_at_replay(wait_and_call)
    else:
        wait_and_call()


def _subscribe_report(op_stream: torch.Stream) -> None:
    _subscribed.add(_checked(op_stream))


def _unsubscribe_report(op_stream: torch.Stream) -> None:
    _checked(op_stream).synchronize()
    _subscribed.discard(op_stream)


def _launch_host_func(op_stream: torch.Stream, fn: Callable[[Any], object], user_data: Any) -> None:
    """Calls `fn(user_data)` between the stream's earlier and later work."""
    if _checked(op_stream) not in _subscribed:
        raise RuntimeError(
            f"_launch_host_func: call _subscribe_report for {op_stream} first"
            + pta_error(ErrCode.PARAM)
        )
    with streams.stream(op_stream):
        call_in_order(lambda: fn(user_data))
