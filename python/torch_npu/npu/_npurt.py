"""The few calls of the runtime that `torch.npu.npurt()` gives. Each returns an aclError."""

import ctypes
from typing import Any

import torch

from acl import rt
from torch_npu import _C

_INVALID_PARAM = 100000
_PORTABLE = 1  # Pinned for every GPU.
_cudart: Any = getattr(torch._C, "_cudart", None)


def npuHostRegister(ptr: int, size: int, flags: int) -> int:
    """Makes ordinary host memory count as pinned. All flags mean that here."""
    if not _C._register_host_memory(ptr, size):
        return _INVALID_PARAM
    if _C._engine_name() == "cuda" and int(_cudart.cudaHostRegister(ptr, size, _PORTABLE)):
        _C._unregister_host_memory(ptr)
        return _INVALID_PARAM
    return 0


def npuHostUnregister(ptr: int) -> int:
    if not _C._unregister_host_memory(ptr):
        return _INVALID_PARAM
    failed = _C._engine_name() == "cuda" and int(_cudart.cudaHostUnregister(ptr))
    return _INVALID_PARAM if failed else 0


def npuStreamCreate(ptr: int) -> int:
    """Stores an aclrtStream of the current device at that address."""
    if ptr == 0:
        return _INVALID_PARAM
    stream, status = rt.create_stream()
    ctypes.c_void_p.from_address(ptr).value = stream
    return int(status)


def npuStreamDestroy(stream: int) -> int:
    return int(rt.destroy_stream(stream))
