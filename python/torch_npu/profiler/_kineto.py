"""Turns what PyTorch's profiler saw into a Recording, without the engine's calls on twins."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _EventType
from torch.autograd import DeviceType

from torch_npu import _C
from torch_npu.profiler._recording import Call, Kernel, MemoryChange, Recording

# See src/torch/measure/timeline.h.
_SPAN_PREFIX = "anynpu::span#"
# PyTorch leaves what happens to device memory outside all ranges out of its tree.
ROOT_RANGE = "anynpu::cycle"
_PYTHON_CALLS = (_EventType.PyCall, _EventType.PyCCall)
# Once npu is registered, PyTorch labels the GPU's events as its own.
_ON_GPU = (DeviceType.CUDA, DeviceType.PrivateUse1)

Span = tuple[int, int, int, int]  # Device, stream, start, end.


class _Place(NamedTuple):
    """The nearest call that is shown, and the span that hides everything below it."""

    call: int | None = None
    span: int | None = None


def fill(recording: Recording, results: Any, spans: Sequence[Span], all_frames: bool) -> None:
    """Without `all_frames`, the only Python calls that are kept are those of modules."""
    events = results.events()
    places = _read_tree(recording, results.experimental_event_tree(), events, all_frames)
    if _C._engine_name() == "cuda":
        kernels = _gpu_kernels(events, places, spans)
    else:
        kernels = _host_kernels(recording.calls, places, spans)
    recording.kernels = sorted(kernels, key=lambda kernel: kernel.start)
    recording.memory.sort(key=lambda change: change.time)


def add_notes(recording: Recording, notes: Sequence[tuple[int, int, int, int]]) -> None:
    """Joins the changes of memory with the MemoryNotes of src/torch/device/storage.h."""
    waiting = collections.defaultdict(list)
    for address, allocated, active, stream in reversed(notes):
        waiting[address, allocated].append((active, stream))
    for index, change in enumerate(recording.memory):
        if found := waiting[change.address, change.allocated]:
            active, stream = found.pop()
            recording.memory[index] = change._replace(active=active, stream=stream)


def _read_tree(
    recording: Recording, roots: list[Any], events: list[Any], all_frames: bool
) -> dict[int, _Place]:
    """Adds calls and memory, and returns the place of every operator by its correlation id."""
    # The tree has the nesting, and the flat list the details. Kineto's own events are linked.
    on_host = [
        event
        for event in events
        if event.device_type() == DeviceType.CPU and not event.linked_correlation_id()
    ]
    details = {(event.correlation_id(), event.name()): event for event in on_host}
    threads: dict[int, int] = {}
    places = {}
    pending = [(root, _Place()) for root in reversed(roots)]
    while pending:
        node, place = pending.pop()
        tag, name = node.tag, node.name
        if tag == _EventType.Allocation:
            _add_memory(recording, node, place.call)
        elif place.span is not None or name == ROOT_RANGE or _is_redispatch(recording, name, place):
            pass
        elif tag == _EventType.TorchOp and name.startswith(_SPAN_PREFIX):
            place = _Place(place.call, int(name.removeprefix(_SPAN_PREFIX)))
        elif tag == _EventType.TorchOp:
            event = details.get((node.correlation_id, name))
            if event is not None:
                threads[node.start_tid] = event.device_resource_id()
            place = _add_call(recording, node, place, event)
        elif tag in _PYTHON_CALLS and (all_frames or name.startswith("nn.Module: ")):
            place = _add_call(recording, node, place, None)
        if tag == _EventType.TorchOp:
            places[node.correlation_id] = place
        pending += [(child, place) for child in reversed(node.children)]

    recording.calls = [
        call._replace(thread=threads.get(call.thread, call.thread), parent=parent)
        for call, parent in zip(recording.calls, _parents(recording.calls), strict=True)
    ]
    return places


def _parents(calls: list[Call]) -> Iterator[int | None]:
    """By time: the tree cuts a record_function short when the Python call that began it returns."""
    stacks: dict[int, list[int]] = {}
    for index, call in enumerate(calls):
        stack = stacks.setdefault(call.thread, [])
        while stack and calls[stack[-1]].end < call.end:
            stack.pop()
        yield stack[-1] if stack else None
        stack.append(index)


def _is_redispatch(recording: Recording, name: str, place: _Place) -> bool:
    """Autocast, autograd and queueing each make an operator call itself."""
    is_operator = name.startswith(("aten::", "npu::", "atb::", "anynpu::"))
    return is_operator and place.call is not None and recording.calls[place.call].name == name


def _add_call(recording: Recording, node: Any, place: _Place, event: Any) -> _Place:
    call = Call(
        name=node.name,
        is_python=node.tag != _EventType.TorchOp,
        thread=node.start_tid,
        start=node.start_time_ns,
        end=max(node.start_time_ns, node.end_time_ns),
        parent=place.call,
        shapes=event.shapes() if event else [],
        dtypes=event.dtypes() if event else [],
        flops=event.flops() if event else 0,
    )
    recording.calls.append(call)
    return _Place(len(recording.calls) - 1)


def _add_memory(recording: Recording, node: Any, call: int | None) -> None:
    block = node.extra_fields
    if block.device.type == "npu":
        recording.memory.append(
            MemoryChange(
                node.start_time_ns,
                block.device.index,
                block.ptr,
                block.alloc_size,
                block.total_allocated,
                block.total_reserved,
                call,
            )
        )


def _host_kernels(
    calls: list[Call], places: dict[int, _Place], spans: Sequence[Span]
) -> list[Kernel]:
    launchers = {place.span: place.call for place in places.values()}
    kernels = []
    for index, (device, stream, start, end) in enumerate(spans):
        if 0 < start <= end:
            call = launchers.get(index)
            name = "(thread not profiled)" if call is None else calls[call].name
            kernels.append(Kernel(name, device, stream, start, end, call))
    return kernels


def _gpu_kernels(
    events: list[Any], places: dict[int, _Place], spans: Sequence[Span]
) -> list[Kernel]:
    launched = [
        (event, places.get(event.linked_correlation_id(), _Place()))
        for event in events
        if event.device_type() in _ON_GPU and not event.is_user_annotation()
    ]
    # Compiled and replayed kernels have no span. Others on their CUDA stream show whose it is.
    streams = {
        (event.device_index(), event.device_resource_id()): spans[place.span][:2]
        for event, place in launched
        if place.span is not None
    }
    count = torch.accelerator.device_count()
    first_on_gpu = {_C._physical_device(device): device for device in reversed(range(count))}
    kernels = []
    for event, place in launched:
        gpu, cuda_stream = event.device_index(), event.device_resource_id()
        if place.span is not None:
            device, stream = spans[place.span][:2]
        else:
            device, stream = streams.get(
                (gpu, cuda_stream), (first_on_gpu.get(gpu, 0), cuda_stream)
            )
        kernels.append(
            Kernel(event.name(), device, stream, event.start_ns(), event.end_ns(), place.call)
        )
    return kernels
