"""pyACL, the Python face of CANN's C API, on anynpu's libraries. It does not import PyTorch.

As on Ascend, a function returns its results and then a status, which is 0 for success.
"""

import ctypes
import os

from acl import rt, util
from acl._library import function

__all__ = ["finalize", "get_recent_err_msg", "get_soc_name", "init", "rt", "util"]


def init(config_path: str | None = None) -> int:
    path = os.fsencode(config_path) if config_path else None
    return int(function("aclInit", ctypes.c_int)(path))


def finalize() -> int:
    return int(function("aclFinalize", ctypes.c_int)())


def get_soc_name() -> str | None:
    return _text("aclrtGetSocName")


def get_recent_err_msg() -> str | None:
    """Why this thread's last call failed."""
    return _text("aclGetRecentErrMsg")


def _text(name: str) -> str | None:
    text: bytes | None = function(name, ctypes.c_char_p)()
    return None if text is None else text.decode(errors="replace")
