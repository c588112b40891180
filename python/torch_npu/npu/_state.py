"""Lazy initialisation. Counting devices and seeding do not need it, so a fork may follow them."""

import os
import threading
from collections.abc import Callable

from torch_npu import _C
from torch_npu.utils._error_code import ErrCode, pta_error

_lock = threading.RLock()
_waiting_calls: list[Callable[[], object]] = []
_done = threading.Event()


def is_initialized() -> bool:
    return _done.is_set() and not _is_in_bad_fork()


def _is_in_bad_fork() -> bool:
    return _C._npu_isInBadFork()


def init() -> None:
    """Initialises the device. PyTorch does this on first use."""
    _lazy_init()


def _lazy_init() -> None:
    if is_initialized():
        return
    with _lock:
        _check_overflow_mode()
        _C._npu_init()
        _done.set()
        while _waiting_calls:
            _waiting_calls.pop(0)()


def _lazy_call(callable: Callable[[], object], **_kwargs: object) -> None:
    with _lock:
        if is_initialized():
            callable()
        else:
            _waiting_calls.append(callable)


def _saturation_forced() -> bool:
    forced = os.environ.get("INF_NAN_MODE_FORCE_DISABLE", "").strip() == "1"
    return forced and _C._chip().family in ("A2", "A3")


def _check_overflow_mode() -> None:
    asked = os.environ.get("INF_NAN_MODE_ENABLE", "").strip() == "0"
    if asked and _C._chip().family in ("A2", "A3") and not _saturation_forced():
        raise RuntimeError(
            f"INF_NAN_MODE_ENABLE=0 is refused on {_C._chip().name} unless "
            "INF_NAN_MODE_FORCE_DISABLE=1 is set too" + pta_error(ErrCode.VALUE)
        )
