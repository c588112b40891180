"""Calls that only mean something on silicon. Each warns once that it has no effect, or raises."""

from collections.abc import Callable
from typing import NoReturn

import torch

from torch_npu import _C, _warnings
from torch_npu.npu._devices import _existing_index
from torch_npu.npu._state import _lazy_init
from torch_npu.utils._error_code import ErrCode, pta_error


def _without_effect(name: str) -> Callable[..., None]:
    def call(*_args: object, **_kwargs: object) -> None:
        _warnings.warn_no_effect(name)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = "Needs Ascend hardware: warns once, and does nothing."
    return call


def _refused(name: str) -> Callable[..., NoReturn]:
    def call(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"{name} needs Ascend hardware, and anynpu has none" + pta_error(ErrCode.NOT_SUPPORT)
        )

    call.__name__ = call.__qualname__ = name
    call.__doc__ = "Needs Ascend hardware: raises NotImplementedError."
    return call


current_blas_handle = _without_effect("current_blas_handle")
set_aoe = _without_effect("set_aoe")
super_kernel_scope_begin = _without_effect("super_kernel_scope_begin")
super_kernel_scope_end = _without_effect("super_kernel_scope_end")

# Callers act on what these return or do, so pretending would mislead them.
_get_uce_addr = _refused("_get_uce_addr")
check_uce_in_memory = _refused("check_uce_in_memory")
obfuscation_calculate = _refused("obfuscation_calculate")
obfuscation_finalize = _refused("obfuscation_finalize")
obfuscation_initialize = _refused("obfuscation_initialize")
restart_device = _refused("restart_device")
stop_device = _refused("stop_device")


def set_op_timeout_ms(timeout: int) -> None:
    """Needs Ascend hardware: checks the value, warns once, and does nothing."""
    if timeout < 0:
        raise OverflowError(f"timeout: can't convert negative value to unsigned int, got {timeout}")
    if timeout >= 2**32:
        raise RuntimeError(
            f"Overflow when unpacking timeout: it must be below 2**32, got {timeout}"
            + pta_error(ErrCode.VALUE)
        )
    _lazy_init()
    _warnings.warn_no_effect("set_op_timeout_ms")


_device_limits: dict[int, dict[str, int]] = {}
_stream_limits: dict[torch.Stream, dict[str, int]] = {}


def _chip_cores() -> dict[str, int]:
    return {"cube_core_num": _C._chip().cube_cores, "vector_core_num": _C._chip().vector_cores}


def _quota(cube_num: int, vector_num: int) -> dict[str, int]:
    wanted = {"cube_core_num": cube_num, "vector_core_num": vector_num}
    for kind, cores in _chip_cores().items():
        if not -1 <= wanted[kind] <= cores:
            raise ValueError(
                f"{kind} must be at most {cores}, or -1, got {wanted[kind]}"
                + pta_error(ErrCode.VALUE)
            )
    _warnings.warn_no_effect("A core limit")
    return {kind: cores for kind, cores in wanted.items() if cores != -1}


def _checked(stream: torch.Stream) -> torch.Stream:
    if not isinstance(stream, torch.Stream):
        raise AssertionError(f"Expected a npu stream, got {stream!r}" + pta_error(ErrCode.TYPE))
    _lazy_init()
    return stream


def _limited_device(device: int) -> int:
    if type(device) is not int:
        raise TypeError(f"device must be an int, got {device!r}" + pta_error(ErrCode.TYPE))
    index = _existing_index(device)
    _lazy_init()
    return index


def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    """Needs Ascend hardware: the limit is checked and read back, but slows nothing down."""
    index = _limited_device(device)
    if index in _device_limits:
        raise RuntimeError(
            f"The limit of npu:{index} can be set only once" + pta_error(ErrCode.NOT_SUPPORT)
        )
    _device_limits[index] = _quota(cube_num, vector_num)


def get_device_limit(device: int) -> dict[str, int]:
    return _chip_cores() | _device_limits.get(_limited_device(device), {})


def set_stream_limit(stream: torch.Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    """Needs Ascend hardware: the limit is checked and read back, but slows nothing down."""
    _stream_limits.setdefault(_checked(stream), {}).update(_quota(cube_num, vector_num))


def reset_stream_limit(stream: torch.Stream) -> None:
    _stream_limits.pop(_checked(stream), None)


def get_stream_limit(stream: torch.Stream) -> dict[str, int]:
    return get_device_limit(_checked(stream).device_index) | _stream_limits.get(stream, {})
