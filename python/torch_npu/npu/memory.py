"""Memory statistics and limits, for each virtual device.

Nothing here calls `torch.accelerator`, whose functions clients replace with these.
"""

import collections
from collections.abc import Iterator
from typing import Any

import torch

from torch_npu import _C
from torch_npu.npu import streams
from torch_npu.npu._custom_allocator import NPUPluggableAllocator, change_current_allocator
from torch_npu.npu._devices import Device, _existing_index
from torch_npu.npu._memory_reports import (
    _dump_snapshot,  # noqa: F401
    _format_summary,
    _record_memory_history,  # noqa: F401
    _snapshot,
)
from torch_npu.npu._pools import MemPool, use_mem_pool
from torch_npu.npu._state import _lazy_init, is_initialized
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = [
    "MemPool",
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "empty_cache",
    "empty_virt_addr_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_host_memory_stats",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
    "use_mem_pool",
]

_raw_allocations: dict[int, torch.Tensor] = {}


def _ready_index(device: Device) -> int:
    index = _existing_index(device)
    _lazy_init()
    return index


def _flatten(nested: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in nested.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    """Empty until the device is initialised."""
    if not is_initialized():
        return {}
    index = _existing_index(device)
    stats = torch._C._accelerator_getDeviceStats(index)
    return {**stats, "num_oom_rejections": _C._oom_rejections(index)}


def memory_stats(device: Device = None) -> dict[str, int]:
    return collections.OrderedDict(sorted(_flatten(memory_stats_as_nested_dict(device))))


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: Device = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: Device = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def reset_peak_memory_stats(device: Device = None) -> None:
    torch._C._accelerator_resetPeakStats(_ready_index(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch._C._accelerator_resetAccumulatedStats(_ready_index(device))


memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    index = _ready_index(device)
    return _format_summary(index, memory_stats(index), abbreviated)


def memory_snapshot() -> list[dict[str, Any]]:
    """The allocator's segments and their blocks, on all devices."""
    return list(_snapshot()["segments"])


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes. The total is ANYNPU_MEMORY or the machine's, at most the chip's."""
    return torch._C._accelerator_getMemoryInfo(_ready_index(device))


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(
            f"Invalid type for fraction argument, must be `float`, got {fraction!r}"
            + pta_error(ErrCode.TYPE)
        )
    if not 0 <= fraction <= 1:
        raise ValueError(
            f"Invalid fraction value: {fraction}. Allowed range: 0~1" + pta_error(ErrCode.VALUE)
        )
    _C._set_memory_fraction(_ready_index(device), fraction)


def get_per_process_memory_fraction(device: Device = None) -> float:
    return _C._get_memory_fraction(_ready_index(device))


def empty_cache() -> None:
    if is_initialized():
        torch._C._accelerator_emptyCache()


def empty_virt_addr_cache() -> None:
    """Like `empty_cache`. On Ascend it frees only the addresses; here the memory goes too."""
    if not _C._has_expandable_segments(_ready_index(None)):
        raise RuntimeError(
            "empty_virt_addr_cache needs PYTORCH_NPU_ALLOC_CONF=expandable_segments:True"
            + pta_error(ErrCode.NOT_SUPPORT)
        )
    empty_cache()


def get_allocator_backend() -> str:
    return "native"


def _set_allocator_settings(env: str) -> None:
    """Replaces the settings of PYTORCH_NPU_ALLOC_CONF."""
    _lazy_init()
    _C._set_allocator_settings(env)


def caching_allocator_alloc(
    size: int, device: Device = None, stream: torch.Stream | int | None = None
) -> int:
    """The address of `size` bytes for use on `stream`, until caching_allocator_delete."""
    on = torch.device("npu", _ready_index(device))
    with streams.stream(streams.ExternalStream(stream) if isinstance(stream, int) else stream):
        block = torch.empty(size, dtype=torch.uint8, device=on)
    if size > 0:
        _raw_allocations[block.data_ptr()] = block
    return block.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if mem_ptr != 0 and _raw_allocations.pop(mem_ptr, None) is None:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x}" + pta_error(ErrCode.PTR))


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    """Statistics of pinned memory. Empty until the device is initialised."""
    return _C._pinned_stats() if is_initialized() else {}


def host_memory_stats() -> dict[str, int]:
    return collections.OrderedDict(sorted(_flatten(host_memory_stats_as_nested_dict())))


def reset_peak_host_memory_stats() -> None:
    _C._pinned_reset_peak()


def reset_accumulated_host_memory_stats() -> None:
    _C._pinned_reset_accumulated()


def host_empty_cache() -> None:
    """Gives back the pinned memory that is not in use."""
    if is_initialized():
        _C._pinned_empty_cache()


_C._npu_hostEmptyCache = host_empty_cache
_C._npu_npuCachingAllocator_set_allocator_settings = _set_allocator_settings
