"""On Ascend, this wraps `os.getenv` to log what is read. Here it is left alone."""

import functools
import logging
import os

_orig_environ_get = os.environ.get


@functools.cache
def _log_once(key: str, val: str) -> None:
    logging.getLogger("torch_npu.env").info("%s is %r", key, val)
