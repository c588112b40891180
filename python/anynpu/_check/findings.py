"""The data of a report, as it is stored in JSON."""

import linecache
from collections.abc import Hashable, Iterable
from typing import Literal, TypedDict

FORMAT_VERSION = 1

Severity = Literal["error", "warning"]


class Frame(TypedDict):
    file: str
    line: int
    function: str
    source: str  # Missing from the native code's, until with_source().


class Evidence(TypedDict):
    what: str
    frames: list[Frame]  # A library's, if the call came from one, then the user's own.


class Sighting(Evidence):
    stream: int  # Its handle, or 0.


class _Cause(TypedDict):
    id: str
    severity: Severity
    message: str
    remedy: str


class Finding(_Cause):
    """One occurrence, as the native code gives it."""

    evidence: list[Sighting]


class Group(_Cause):
    """All occurrences of a cause at one place, in the words of the first."""

    evidence: list[Evidence]
    count: int
    processes: list[str]


class Suppressed(Group):
    by: Literal["waiver", "baseline"]


class Timeline(TypedDict):
    process: str
    device: int
    peak_bytes: int
    peak_frames: list[Frame]
    start_seconds: float
    interval_seconds: float
    levels: list[int]  # The most bytes allocated in each interval.


class Chip(TypedDict):
    name: str
    memory_bytes: int


class Notes(TypedDict):
    """What a process has to add to the report."""

    author: str  # The same in all of its notes.
    chip: Chip
    engine: str
    findings: list[Group]  # Their counts are of the occurrences since its last notes.
    memory: list[Timeline]  # These replace its earlier ones.


class _Additions(TypedDict, total=False):
    suppressed: list[Suppressed]  # Left out if there are none.


class Report(_Additions):
    format_version: int
    command: list[str]
    script_status: int
    chip: Chip | None  # None, like the engine, if no process loaded torch_npu.
    engine: str | None
    errors: int
    warnings: int
    findings: list[Group]
    memory: list[Timeline]


def place_of(finding: Finding | Group) -> Hashable:
    """Equal for the occurrences that make one group."""
    lines = (tuple((f["file"], f["line"]) for f in one["frames"]) for one in finding["evidence"])
    return finding["id"], *lines


def with_source(frames: list[Frame]) -> list[Frame]:
    return [
        {**frame, "source": linecache.getline(frame["file"], frame["line"] or 0).strip()}
        for frame in frames
    ]


def group_of(finding: Finding, process: str | None = None) -> Group:
    return {
        "id": finding["id"],
        "severity": finding["severity"],
        "message": finding["message"],
        "remedy": finding["remedy"],
        "evidence": [
            {"what": one["what"], "frames": with_source(one["frames"])}
            for one in finding["evidence"]
        ],
        "count": 1,
        "processes": [process] if process else [],
    }


def merge(groups: Iterable[Group]) -> list[Group]:
    """Joins the groups of several processes."""
    merged: dict[Hashable, Group] = {}
    for group in groups:
        joint = merged.setdefault(place_of(group), {**group, "count": 0, "processes": []})
        joint["count"] += group["count"]
        joint["processes"] += group["processes"]
    for joint in merged.values():
        joint["processes"] = sorted(set(joint["processes"]))
    return list(merged.values())


def by_cause(groups: Iterable[Group]) -> list[list[Group]]:
    causes: dict[str, list[Group]] = {}
    for group in groups:
        causes.setdefault(group["id"], []).append(group)
    return list(causes.values())


def groups_in(notes: Iterable[Notes]) -> list[Group]:
    return merge(group for one in notes for group in one["findings"])


def make_report(
    command: list[str], status: int, started: float, notes: list[Notes], groups: list[Group]
) -> Report:
    """`groups` are those of the notes that count."""
    errors = sum(group["severity"] == "error" for group in groups)
    memory: list[Timeline] = [
        {**timeline, "start_seconds": round(timeline["start_seconds"] - started, 3)}
        for one in {each["author"]: each for each in notes}.values()
        for timeline in one["memory"]
    ]
    return {
        "format_version": FORMAT_VERSION,
        "command": command,
        "script_status": status,
        "chip": notes[0]["chip"] if notes else None,
        "engine": notes[0]["engine"] if notes else None,
        "errors": errors,
        "warnings": len(groups) - errors,
        "findings": groups,
        "memory": sorted(memory, key=lambda timeline: (timeline["device"], timeline["process"])),
    }
