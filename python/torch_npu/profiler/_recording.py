"""What one profiling cycle saw, and its raw files. Times are nanoseconds since the Unix epoch."""

import bisect
import dataclasses
import functools
import json
from pathlib import Path
from typing import NamedTuple

from torch_npu import _text

FORMAT_VERSION = 1
STEP_PREFIX = "ProfilerStep#"

_HOST_FILE = "FRAMEWORK/host.json"
_DEVICE_FILE = "PROF_000001/device.json"


class Call(NamedTuple):
    """An operator or a Python function. Callers come before what they call."""

    name: str
    is_python: bool
    thread: int
    start: int
    end: int
    parent: int | None
    shapes: list[list[int]]
    dtypes: list[str]
    flops: int


class Kernel(NamedTuple):
    name: str
    device: int
    stream: int
    start: int
    end: int
    call: int | None


class MemoryChange(NamedTuple):
    time: int
    device: int
    address: int
    size: int  # Negative for a release.
    allocated: int
    reserved: int
    call: int | None
    active: int | None = None
    stream: int | None = None  # The current aclrtStream.


class Mark(NamedTuple):
    """An mstx mark or range, or a garbage collection. With a device, `track` is a stream."""

    name: str
    domain: str
    device: int | None
    track: int
    start: int
    end: int


@dataclasses.dataclass
class Recording:
    pid: int
    processor: str  # CPU or GPU
    measured_on: str
    shows_host: bool
    shows_device: bool
    shows_memory: bool
    shows_details: bool = False  # From Level1 on.
    calls: list[Call] = dataclasses.field(default_factory=list)
    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    memory: list[MemoryChange] = dataclasses.field(default_factory=list)
    marks: list[Mark] = dataclasses.field(default_factory=list)

    @property
    def notice(self) -> str:
        return f"Measured by anynpu on {self.measured_on}. These are not Ascend's times."

    @functools.cached_property
    def steps(self) -> list[Call]:
        found = (call for call in self.calls if call.name.startswith(STEP_PREFIX))
        return sorted(found, key=lambda call: call.start)

    def step_of(self, kernel: Kernel) -> str:
        """The step that launched the kernel, which may have run later."""
        launch = kernel.start if kernel.call is None else self.calls[kernel.call].start
        begun = bisect.bisect_right(self.steps, launch, key=lambda step: step.start)
        return self.steps[max(begun - 1, 0)].name.removeprefix(STEP_PREFIX) if self.steps else ""

    def callers(self, call: Call) -> list[Call]:
        """Innermost first."""
        found = []
        while call.parent is not None:
            call = self.calls[call.parent]
            found.append(call)
        return found

    def python_stack(self, call: Call) -> list[str]:
        return [caller.name for caller in self.callers(call) if caller.is_python]

    @functools.cached_property
    def durations(self) -> list["Durations"]:
        """For each call. An operator's own time excludes other operators, but not Python's."""
        times = [Durations(call.end - call.start, call.end - call.start) for call in self.calls]
        for kernel in self.kernels:
            if kernel.call is not None:
                times[kernel.call].device_self += kernel.end - kernel.start
        for call, own in zip(reversed(self.calls), reversed(times), strict=True):
            own.device_total += own.device_self
            if call.parent is not None:
                in_operators = own.host_total - (own.host_self if call.is_python else 0)
                times[call.parent].host_self -= in_operators
                times[call.parent].device_total += own.device_total
        return times

    def save(self, folder: Path) -> None:
        host = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        device = {"kernels": host.pop("kernels")}
        for name, content in ((_HOST_FILE, host), (_DEVICE_FILE, device)):
            (folder / name).parent.mkdir(0o750, exist_ok=True)
            (folder / name).write_text(json.dumps({"format_version": FORMAT_VERSION, **content}))

    @classmethod
    def load(cls, folder: Path) -> "Recording":
        fields = {}
        for path in (folder / _HOST_FILE, folder / _DEVICE_FILE):
            content = _text.read_json(path)
            version = content.pop("format_version", None) if isinstance(content, dict) else None
            if version != FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {version!r}, and this anynpu reads {FORMAT_VERSION}"
                )
            fields.update(content)
        rows = {"calls": Call, "kernels": Kernel, "memory": MemoryChange, "marks": Mark}
        try:
            for name, row in rows.items():
                fields[name] = [row(*values) for values in fields[name]]
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"the raw files in {folder} are damaged: {error}") from None


@dataclasses.dataclass
class Durations:
    host_self: int
    host_total: int
    device_self: int = 0
    device_total: int = 0


def microseconds(nanoseconds: int) -> str:
    """Exact: a float cannot hold the nanoseconds of a date."""
    whole, fraction = divmod(max(nanoseconds, 0), 1000)
    return f"{whole}.{fraction:03}"
