"""Snapshots, in the form that PyTorch's memory viewer reads, and the summary table."""

import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import torch

from torch_npu import _C
from torch_npu.npu._devices import Device, _existing_index, device_count
from torch_npu.npu._state import _lazy_init
from torch_npu.utils._error_code import ErrCode, pta_error

_Segment = dict[str, Any]

_SUMMARY_ROWS = {
    "allocated_bytes": "Allocated memory",
    "active_bytes": "Active memory",
    "requested_bytes": "Requested memory",
    "reserved_bytes": "NPU reserved memory",
    "inactive_split_bytes": "Non-releasable memory",
    "allocation": "Allocations",
    "active": "Active allocs",
    "segment": "NPU reserved segments",
    "inactive_split": "Non-releasable allocs",
}


def _record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Device = None,
) -> None:
    """Records tensors' allocations and frees for _snapshot(); None stops.

    Allocations get their Python stack unless `context` is None. C++ frames are never recorded.
    """
    if enabled not in (None, False, True, "state", "all") or stacks not in ("python", "all"):
        raise ValueError(
            f"Invalid enabled={enabled!r} or stacks={stacks!r}" + pta_error(ErrCode.VALUE)
        )
    _lazy_init()
    for index in range(device_count()) if device is None else [_existing_index(device)]:
        _C._record_memory_history(index, max_entries if enabled else 0, context is not None)


def _host_segments() -> Iterator[_Segment]:
    for device in _C._devices_in_use():
        for small, blocks in _C._host_segments(device):
            in_use = sum(size for _, size, requested in blocks if requested)
            yield {
                "device": device,
                "address": blocks[0][0],
                "total_size": sum(size for _, size, _ in blocks),
                "allocated_size": in_use,
                "active_size": in_use,
                "requested_size": sum(requested for _, _, requested in blocks),
                "stream": 0,
                "segment_type": "small" if small else "large",
                "segment_pool_id": (0, 0),
                "is_expandable": False,
                "frames": [],
                "blocks": [
                    {
                        "address": address,
                        "size": size,
                        "requested_size": requested,
                        "state": "active_allocated" if requested else "inactive",
                    }
                    for address, size, requested in blocks
                ],
            }


def _cuda_segments() -> Iterator[_Segment]:
    # Virtual devices on one GPU share its segments, which are listed under the first of them.
    first_on = {_C._physical_device(device): device for device in reversed(_C._devices_in_use())}
    for segment in torch.cuda.memory_snapshot() if first_on else []:
        if segment["device"] in first_on:
            yield {**segment, "device": first_on[segment["device"]]}


def _snapshot(device: Device = None) -> dict[str, Any]:
    """Segments and recorded history of all devices, or of one."""
    wanted = _C._devices_in_use() if device is None else [_existing_index(device)]
    traces = [_C._memory_history(i) if i in wanted else [] for i in range(device_count())]
    frames = {e["addr"]: e["frames"] for trace in traces for e in trace if e["action"] == "alloc"}

    everywhere = _host_segments() if _C._engine_name() == "host" else _cuda_segments()
    segments = [segment for segment in everywhere if segment["device"] in wanted]
    for segment in segments:
        for block in segment["blocks"]:
            in_use = block["state"] != "inactive"
            block["frames"] = frames.get(block["address"], []) if in_use else []
    return {"segments": segments, "device_traces": traces}


def _dump_snapshot(filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
    contents = pickle.dumps(_snapshot())
    with open(filename, "wb") as file:
        file.write(contents)


def _cell(value: int, is_bytes: bool) -> str:
    units, step = (("B", "KiB", "MiB", "GiB", "TiB"), 1024) if is_bytes else (("", "K", "M"), 1000)
    unit = 0
    while unit + 1 < len(units) and value >= 768 * step:
        value, unit = value // step, unit + 1
    return f"{value:>7} {units[unit]:<4}"


def _format_summary(device: int, stats: dict[str, int], abbreviated: bool) -> str:
    ooms, retries = stats["num_ooms"], stats["num_alloc_retries"]
    lines = [
        "=" * 75,
        f" {'':16} PyTorch NPU memory summary, device ID {device:<18} ",
        "-" * 75,
        f"  {'':9} NPU OOMs: {ooms:<13} | {'':6} npuMalloc retries: {retries:<9}  ",
        "=" * 75,
        "        Metric         | Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed  ",
    ]
    for key, title in _SUMMARY_ROWS.items():
        pools = {"all": title}
        if not abbreviated:
            pools |= {"large_pool": "      from large pool", "small_pool": "      from small pool"}
        lines.append("-" * 75)
        for pool, label in pools.items():
            cells = [
                _cell(stats[f"{key}.{pool}.{column}"], key.endswith("bytes"))
                for column in ("current", "peak", "allocated", "freed")
            ]
            lines.append("|".join([f" {label:<22}", *cells]))
    lines.append("=" * 75)
    return "".join(f"|{line}|\n" for line in lines)
