"""A Recording as the CSV files that Ascend's tools read."""

import collections
import csv
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch_npu.profiler._recording import STEP_PREFIX, Kernel, MemoryChange, Recording
from torch_npu.profiler._recording import microseconds as us

# The first row names the columns.
_Table = Iterator[Iterable[object]]

_UNKNOWN = "N/A"


def write(recording: Recording, folder: Path) -> None:
    for wanted, tables in (
        (recording.shows_host, [_operator_details]),
        (recording.shows_device, [_kernel_details, _op_statistic, _step_trace_time]),
        (recording.shows_details, [_api_statistic]),
        (recording.shows_memory, [_memory_record, _operator_memory]),
    ):
        for table in tables if wanted else []:
            path = folder / f"{table.__name__.lstrip('_')}.csv"
            with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
                csv.writer(file).writerows(map(_as_text, row) for row in table(recording))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula, and CSV has no NUL."""
    if not isinstance(cell, str):
        return cell
    risky = cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return ("'" if risky else "") + cell.replace("\0", "\\0")


def _shapes(shapes: list[Any]) -> str:
    return ";".join(",".join(map(str, shape)) for shape in shapes)


def _type(recording: Recording, kernel: Kernel) -> str:
    name = kernel.name if kernel.call is None else recording.calls[kernel.call].name
    return name.removeprefix("aten::").removeprefix("npu::")


def _operator_details(recording: Recording) -> _Table:
    yield (
        "Name",
        "Input Shapes",
        "Call Stack",
        "Host Self Duration(us)",
        "Host Total Duration(us)",
        "Device Self Duration(us)",
        "Device Total Duration(us)",
        "Device Self Duration With AICore(us)",
        "Device Total Duration With AICore(us)",
    )
    for call, times in zip(recording.calls, recording.durations, strict=True):
        if not call.is_python:
            device = us(times.device_self), us(times.device_total)
            stack = ";\n".join(recording.python_stack(call))
            host = us(times.host_self), us(times.host_total)
            yield call.name, _shapes(call.shapes), stack, *host, *device, *device


def _kernel_columns(recording: Recording) -> list[str]:
    detailed = recording.shows_details
    shaped = detailed or any(call.shapes for call in recording.calls)
    groups = [
        (bool(recording.steps), ["Step Id"]),
        (True, ["Device_id"]),
        (detailed, ["Model ID", "Task ID", "Stream ID"]),
        (True, ["Name", "Type"]),
        (detailed, ["OP State"]),
        (
            True,
            ["Accelerator Core", "Start Time(us)", "Duration(us)", "Wait Time(us)", "Block Num"],
        ),
        (detailed, ["Mix Block Num", "HF32 Eligible"]),
        (shaped, ["Input Shapes", "Input Data Types", "Input Formats"]),
        (shaped, ["Output Shapes", "Output Data Types", "Output Formats"]),
    ]
    return [name for shown, names in groups if shown for name in names]


def _kernel_details(recording: Recording) -> _Table:
    yield (columns := _kernel_columns(recording))
    last_end: dict[tuple[int, int], int] = {}
    tasks: collections.Counter[tuple[int, int]] = collections.Counter()
    for kernel in recording.kernels:
        lane = kernel.device, kernel.stream
        known = {
            "Step Id": recording.step_of(kernel),
            "Device_id": kernel.device,
            "Task ID": tasks[lane],
            "Stream ID": kernel.stream,
            "Name": kernel.name,
            "Type": _type(recording, kernel),
            "Accelerator Core": recording.processor,
            "Start Time(us)": us(kernel.start),
            "Duration(us)": us(kernel.end - kernel.start),
            "Wait Time(us)": us(kernel.start - last_end.get(lane, kernel.start)),
        }
        if kernel.call is not None and (call := recording.calls[kernel.call]).shapes:
            known["Input Shapes"] = _shapes(call.shapes)
            known["Input Data Types"] = ";".join(call.dtypes)
        yield [known.get(column, _UNKNOWN) for column in columns]
        last_end[lane] = kernel.end
        tasks[lane] += 1


def _api_statistic(recording: Recording) -> _Table:
    """The host's time in each kind of call that launched work."""
    yield (
        "Device_id",
        "Level",
        "API Name",
        "Time(us)",
        "Count",
        "Avg(us)",
        "Min(us)",
        "Max(us)",
        "Variance",
    )
    groups = collections.defaultdict(list)
    for index in sorted({kernel.call for kernel in recording.kernels if kernel.call is not None}):
        groups[recording.calls[index].name].append(recording.durations[index].host_self)
    for name, times in sorted(groups.items(), key=lambda group: -sum(group[1])):
        spread = map(us, (sum(times) // len(times), min(times), max(times)))
        variance = round(statistics.pvariance(times) / 1e6, 3)
        yield "host", "node", name, us(sum(times)), len(times), *spread, variance


def _op_statistic(recording: Recording) -> _Table:
    yield (
        "Device_id",
        "OP Type",
        "Core Type",
        "Count",
        "Total Time(us)",
        "Min Time(us)",
        "Avg Time(us)",
        "Max Time(us)",
        "Ratio(%)",
    )
    groups = collections.defaultdict(list)
    busy: collections.Counter[int] = collections.Counter()
    for kernel in recording.kernels:
        groups[kernel.device, _type(recording, kernel)].append(kernel.end - kernel.start)
        busy[kernel.device] += kernel.end - kernel.start
    for (device, kind), times in sorted(groups.items(), key=lambda group: -sum(group[1])):
        total = sum(times)
        figures = map(us, (total, min(times), total // len(times), max(times)))
        ratio = round(100 * total / max(busy[device], 1), 3)
        yield device, kind, recording.processor, len(times), *figures, ratio


def _covered(kernels: Iterable[Kernel]) -> int:
    """The time in which any of them ran. They come in order of their starts."""
    total = reached = 0
    for kernel in kernels:
        total += max(kernel.end - max(kernel.start, reached), 0)
        reached = max(reached, kernel.end)
    return total


def _step_trace_time(recording: Recording) -> _Table:
    yield (
        "Device_id",
        "Step",
        "Computing",
        "Communication(Not Overlapped)",
        "Overlapped",
        "Communication",
        "Free",
        "Stage",
        "Bubble",
        "Communication(Not Overlapped and Exclude Receive)",
        "Preparing",
    )
    groups = collections.defaultdict(list)
    for kernel in recording.kernels:
        groups[kernel.device, recording.step_of(kernel)].append(kernel)
    starts = {call.name.removeprefix(STEP_PREFIX): call.start for call in recording.steps}
    for (device, step), kernels in groups.items():
        talking: list[Kernel] = []
        computing: list[Kernel] = []
        for kernel in kernels:
            is_collective = _type(recording, kernel).startswith(("c10d::", "nccl", "hccl"))
            (talking if is_collective else computing).append(kernel)
        busy, compute, talk = _covered(kernels), _covered(computing), _covered(talking)
        receives = [one for one in talking if _type(recording, one).startswith("c10d::recv")]
        bubble = _covered(receives)
        whole = max(kernel.end for kernel in kernels) - kernels[0].start
        alone = busy - compute
        times = compute, alone, talk - alone, talk, whole - busy, whole - bubble, bubble
        preparing = us(kernels[0].start - starts[step]) if step in starts else _UNKNOWN
        yield device, step, *map(us, times), us(alone - bubble), preparing


def _totals(change: MemoryChange | None) -> list[float | None]:
    totals = (change.allocated, change.reserved, change.active) if change else (None,) * 3
    return [None if total is None else total / 2**20 for total in totals]


def _memory_record(recording: Recording) -> _Table:
    totals = (f"Total {kind}(MB)" for kind in ("Allocated", "Reserved", "Active"))
    yield "Component", "Timestamp(us)", *totals, "Stream Ptr", "Device Type"
    for change in recording.memory:
        yield "PTA", us(change.time), *_totals(change), change.stream, f"NPU:{change.device}"


def _operator_memory(recording: Recording) -> _Table:
    yield (
        "Name",
        "Size(KB)",
        "Allocation Time(us)",
        "Release Time(us)",
        "Active Release Time(us)",
        "Duration(us)",
        "Active Duration(us)",
        "Allocation Total Allocated(MB)",
        "Allocation Total Reserved(MB)",
        "Allocation Total Active(MB)",
        "Release Total Allocated(MB)",
        "Release Total Reserved(MB)",
        "Release Total Active(MB)",
        "Stream Ptr",
        "Device Type",
    )
    live: dict[tuple[int, int], MemoryChange] = {}
    lives: list[tuple[MemoryChange, MemoryChange | None]] = []
    for change in recording.memory:
        if change.size > 0:
            live[change.device, change.address] = change
        elif birth := live.pop((change.device, change.address), None):
            lives.append((birth, change))
    lives += [(birth, None) for birth in live.values()]
    for birth, death in sorted(lives, key=lambda life: life[0].time):
        yield (
            "" if birth.call is None else recording.calls[birth.call].name,
            birth.size / 2**10,
            us(birth.time),
            *((us(death.time), "", us(death.time - birth.time), "") if death else [""] * 4),
            *_totals(birth),
            *_totals(death),
            birth.stream,
            f"NPU:{birth.device}",
        )
