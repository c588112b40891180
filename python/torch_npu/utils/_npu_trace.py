"""Callbacks for what a program asks of the device, for those who write checkers.

They fire after `torch_npu._C._activate_npu_trace(mode)`: the two on operators in mode 1, the rest
in mode 0. Handles are integers: a stream's `npu_stream`, an event's `npu_event`, an address.
Callbacks run in the order of their registration, and their exceptions are logged, not raised.
"""

import atexit
import collections
import logging
import os
from collections.abc import Callable

from torch_npu import _C

_Callback = Callable[..., object]

_logger = logging.getLogger(__name__)
_callbacks: dict[str, list[tuple[_Callback, str]]] = collections.defaultdict(list)
_recorded_streams: dict[int, set[int]] = {}

atexit.register(_C._deactivate_npu_trace)


def print_check_msg(msg: str) -> None:
    print(f"[sanitizer]({os.getpid()}) {msg}")


def _fire(kind: str, *arguments: int | str) -> None:
    if kind == "npu_record_stream":
        _recorded_streams.setdefault(int(arguments[0]), set()).add(int(arguments[1]))
    elif kind == "npu_erase_stream":
        _recorded_streams.get(int(arguments[0]), set()).discard(int(arguments[1]))
    for callback, name in _callbacks.get(kind, ()):
        try:
            callback(*arguments)
        except Exception:
            _logger.exception("The callback %s for %s failed", name, kind)
    if kind == "npu_memory_deallocation":
        for stream in _recorded_streams.pop(int(arguments[0]), ()):
            _fire("npu_erase_stream", arguments[0], stream)


def _registrar(kind: str) -> Callable[[_Callback, str], None]:
    def register(cb: _Callback, cb_name: str) -> None:
        if not callable(cb):
            raise TypeError(f"{register.__name__}: cb must be callable, got {cb!r}")
        _callbacks[kind].append((cb, cb_name))

    register.__name__ = register.__qualname__ = f"register_callback_for_{kind}"
    return register


# These get the operator's name.
register_callback_for_acl_start_execution = _registrar("acl_start_execution")
register_callback_for_acl_finish_execution = _registrar("acl_finish_execution")
# The event.
register_callback_for_npu_event_creation = _registrar("npu_event_creation")
register_callback_for_npu_event_deletion = _registrar("npu_event_deletion")
register_callback_for_npu_event_synchronization = _registrar("npu_event_synchronization")
# The event and the stream.
register_callback_for_npu_event_record = _registrar("npu_event_record")
register_callback_for_npu_event_wait = _registrar("npu_event_wait")
# The stream.
register_callback_for_npu_stream_creation = _registrar("npu_stream_creation")
register_callback_for_npu_stream_synchronization = _registrar("npu_stream_synchronization")
# Nothing.
register_callback_for_npu_device_synchronization = _registrar("npu_device_synchronization")
# The storage's address.
register_callback_for_npu_memory_allocation = _registrar("npu_memory_allocation")
register_callback_for_npu_memory_deallocation = _registrar("npu_memory_deallocation")
# The storage's address and the stream. A recorded stream is erased at the latest when it is freed.
register_callback_for_npu_record_stream = _registrar("npu_record_stream")
register_callback_for_npu_erase_stream = _registrar("npu_erase_stream")
