"""Streams and events."""

import functools
import time
from typing import Any, NoReturn, TypeVar

import torch

from torch_npu import _C
from torch_npu.npu._devices import Device, _existing_index, _get_device_index
from torch_npu.npu._state import _lazy_init
from torch_npu.utils._error_code import ErrCode, pta_error

_S = TypeVar("_S", bound="Stream")

_SYNC_DEBUG_MODES = ("default", "warn", "error")


class Stream(torch.Stream):
    """The next of a pool of 32 streams. A negative priority picks from a pool of urgent ones."""

    def __new__(cls: type[_S], device: Device = None, priority: int = 0, **numbers: int) -> _S:
        _lazy_init()
        create: Any = super().__new__
        if numbers:
            return create(cls, **numbers)  # type: ignore[no-any-return]
        on = torch.device("npu", _get_device_index(device, optional=True))
        return create(cls, on, priority=priority)  # type: ignore[no-any-return]

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = Event() if event is None else event
        event.record(self)
        return event

    @property
    def npu_stream(self) -> int:
        """The aclrtStream."""
        return _C._stream_handle(self.stream_id, self.device_index)

    @property
    def priority(self) -> NoReturn:
        raise RuntimeError("An npu stream has no priority to read" + pta_error(ErrCode.NOT_SUPPORT))

    @staticmethod
    def priority_range() -> NoReturn:
        raise RuntimeError("npu streams have no priority range" + pta_error(ErrCode.NOT_SUPPORT))

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={self.npu_stream:#x}>"


class SyncLaunchStream(Stream):
    """Skips torch_npu's launch queue. anynpu has none, so this is an ordinary stream."""


class ExternalStream(Stream):
    """Wraps an aclrtStream, such as one from aclrtCreateStream."""

    def __new__(cls, stream_ptr: int, device: Device = None) -> "ExternalStream":
        _lazy_init()
        stream = _from_numbers(cls, _C._external_stream(stream_ptr))
        if device is not None and _get_device_index(device, optional=True) != stream.device_index:
            raise ValueError(
                f"The stream belongs to {stream.device}, not {device}" + pta_error(ErrCode.VALUE)
            )
        return stream


def _from_numbers(cls: type[_S], numbers: tuple[int, int, int]) -> _S:
    stream_id, index, kind = numbers
    return Stream.__new__(cls, stream_id=stream_id, device_index=index, device_type=kind)


class Event(torch.Event):
    """A point in a stream's work, which the host and other streams can wait for."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> "Event":
        if interprocess and enable_timing:
            raise RuntimeError(
                "An interprocess event cannot have enable_timing=True" + pta_error(ErrCode.PARAM)
            )
        create: Any = super().__new__
        event: Event = create(cls, "npu", enable_timing=enable_timing, blocking=blocking)
        if interprocess:
            _lazy_init()
            _C._share_event(event, _C._npu_getDevice(), b"")
        return event

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    @classmethod
    def from_ipc_handle(cls, device: Device, handle: bytes) -> "Event":
        """The event that another process's `ipc_handle()` named, and that it still has."""
        if not isinstance(handle, bytes) or not handle:
            raise ValueError(f"{handle!r} is not an event's handle" + pta_error(ErrCode.VALUE))
        _lazy_init()
        event = cls()
        _C._share_event(event, _get_device_index(device, optional=True), handle)
        return event

    def ipc_handle(self) -> bytes:
        """For an event with `interprocess=True`."""
        return _C._event_handle(self)

    @property
    def device(self) -> Any:  # type: ignore[override]
        """None until the event is first recorded."""
        return super().device if self.event_id else None

    @property
    def npu_event(self) -> int:
        """0 until the event is first recorded."""
        return self.event_id

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Milliseconds from this event to that one. Both must be timed, recorded and complete."""
        # PyTorch's own method refuses subclasses.
        if not (self.event_id and end_event.event_id and end_event.device.type == "npu"):
            raise RuntimeError(
                "Both events must be recorded on npu before calculating elapsed time"
                + pta_error(ErrCode.PARAM)
            )
        if self.device != end_event.device:
            raise RuntimeError(
                f"Both events must be on one device, got {self.device} and {end_event.device}"
                + pta_error(ErrCode.PARAM)
            )
        return _C._elapsed_time(self.event_id, end_event.event_id)

    def recorded_time(self) -> int:
        """When the work before this timed event was done, in nanoseconds of the monotonic clock."""
        origin, origin_ns = _clock_origin(self.device or current_stream().device)
        return origin_ns + round(origin.elapsed_time(self) * 1e6)

    def __repr__(self) -> str:
        handle = f"{self.npu_event:#x}" if self.npu_event else "uninitialized"
        return f"<torch_npu.npu.Event {handle}>"


class ExternalEvent:
    """A flag through which work outside a graph lets a replay go on."""

    def __init__(self) -> None:
        self._event = _C._ExternalEvent()

    def record(self, stream: torch.Stream | None = None) -> None:
        _lazy_init()
        self._event.record(current_stream() if stream is None else stream)

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Holds the stream until a record. If captured, holds each replay until a new record."""
        _lazy_init()
        self._event.wait(current_stream() if stream is None else stream)

    def reset(self, stream: torch.Stream | None = None) -> None:
        _lazy_init()
        self._event.reset(current_stream() if stream is None else stream)


@functools.cache
def _clock_origin(device: torch.device) -> tuple[Event, int]:
    origin = Event(enable_timing=True)
    origin.record(Stream(device))
    origin.synchronize()
    return origin, time.monotonic_ns()


def current_stream(device: Device = None) -> Stream:
    _lazy_init()
    return _from_numbers(Stream, _C._npu_getCurrentStream(_get_device_index(device, optional=True)))


def default_stream(device: Device = None) -> Stream:
    _lazy_init()
    return _from_numbers(Stream, _C._npu_getDefaultStream(_get_device_index(device, optional=True)))


def set_stream(stream: torch.Stream | None) -> None:
    """Makes the stream, and its device, current on this thread. None does nothing."""
    if stream is not None:
        _C._npu_setStream(stream.stream_id, _get_device_index(stream.device), stream.device_type)


class StreamContext:
    """A context in which `stream` and its device are current. None does nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[Stream, Stream]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_stream(self.stream.device), current_stream()))
            set_stream(self.stream)

    def __exit__(self, *_exception: object) -> None:
        if self.stream is not None:
            for outer in self._outer.pop():
                set_stream(outer)


def stream(stream: torch.Stream | None) -> StreamContext:
    return StreamContext(stream)


def _erase_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Takes back `tensor.record_stream(stream)`. Wait for that stream's use of the tensor first."""
    for name, value, kind in (("tensor", tensor, torch.Tensor), ("stream", stream, torch.Stream)):
        if not isinstance(value, kind):
            raise TypeError(
                f"{name} should be {kind.__name__}, got {type(value)}" + pta_error(ErrCode.TYPE)
            )
    if tensor.device.type != "npu":
        raise RuntimeError(
            f"tensor must be on the npu device, got {tensor.device}" + pta_error(ErrCode.PARAM)
        )
    _C._erase_stream(tensor, stream)


def utilization(device: Device = None) -> int:
    """100 while the device's current stream has work pending, else 0."""
    return 0 if current_stream(_existing_index(device)).query() else 100


def _sleep(cycles: int) -> None:
    """Delays the current stream. A cycle is a nanosecond."""
    if cycles <= 0:
        raise RuntimeError(
            f"_sleep: cycles must be positive, got {cycles}" + pta_error(ErrCode.VALUE)
        )
    _lazy_init()
    _C._sleep(int(cycles))


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """What a call that makes the host wait does: nothing (0, "default"), "warn" or "error"."""
    mode = _SYNC_DEBUG_MODES.index(debug_mode) if debug_mode in _SYNC_DEBUG_MODES else debug_mode
    if not isinstance(mode, int) or not 0 <= mode < len(_SYNC_DEBUG_MODES):
        valid = "`default`, `warn`, `error`" if isinstance(mode, str) else "0,1,2"
        raise RuntimeError(
            f"invalid value of debug_mode, expected one of {valid}, got {debug_mode!r}"
            + pta_error(ErrCode.PARAM)
        )
    _C._set_sync_debug_mode(mode)


def get_sync_debug_mode() -> int:
    return _C._get_sync_debug_mode()
