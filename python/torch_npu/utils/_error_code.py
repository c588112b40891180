"""The searchable codes that end torch_npu's error messages."""

import atexit
import enum
import os
import re
import sys
import time

import torch

from torch_npu import _C


class ErrCode(enum.Enum):
    SUCCESS = (0, "success")
    PARAM = (1, "invalid parameter")
    TYPE = (2, "invalid type")
    VALUE = (3, "invalid value")
    PTR = (4, "invalid pointer")
    INTERNAL = (5, "internal error")
    MEMORY = (6, "memory error")
    NOT_SUPPORT = (7, "feature not supported")
    NOT_FOUND = (8, "resource not found")
    UNAVAIL = (9, "resource unavailable")
    SYSCALL = (10, "system call failed")
    TIMEOUT = (11, "timeout error")
    PERMISSION = (12, "permission error")
    ACL = (100, "call acl api failed")
    HCCL = (200, "call hccl api failed")
    GE = (300, "call ge api failed")
    EXCEPT = (999, "applicaiton exception")  # Spelt as log parsers know it.

    def __init__(self, code: int, msg: str) -> None:
        self.code = code
        self.msg = msg


def _suffix(domain: int, name: str, error: ErrCode) -> str:
    interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    if interactive or os.environ.get("TORCH_NPU_COMPACT_ERROR_OUTPUT") == "1":
        return ""
    device = _C._npu_getDevice() if _C._npu_hasPrimaryContext(0) else -1
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if in_group else -1
    return (
        f"\n[ERROR] {time.strftime('%Y-%m-%d-%H:%M:%S')} "
        f"(PID:{os.getpid()}, Device:{device}, RankID:{rank}) "
        f"ERR{domain:02}{error.code:03} {name} {error.msg}"
    )


def pta_error(error: ErrCode) -> str:
    return _suffix(0, "PTA", error)


def ops_error(error: ErrCode) -> str:
    return _suffix(1, "OPS", error)


def dist_error(error: ErrCode) -> str:
    return _suffix(2, "DIST", error)


def graph_error(error: ErrCode) -> str:
    return _suffix(3, "GRAPH", error)


def prof_error(error: ErrCode) -> str:
    return _suffix(4, "PROF", error)


def _report_uncoded_exceptions() -> None:
    """A process that dies of an exception without a code prints ERR99999 as it exits."""

    @atexit.register
    def report() -> None:
        error = getattr(sys, "last_value", None)
        if not isinstance(error, Exception) or re.search(r"ERR\d{5}", str(error)):
            return
        # pytest and debuggers also leave an exception there; only a fatal one starts at the top.
        traceback = getattr(sys, "last_traceback", None)
        if traceback is not None and traceback.tb_frame.f_back is None:
            line = _suffix(99, "UNKNOWN", ErrCode.EXCEPT).lstrip()
            print(line, end="\n" if line else "")
