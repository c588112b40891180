"""A report as plain text."""

import contextlib
import os
import shlex
import textwrap

from anynpu._check import findings
from anynpu._check.findings import Frame, Group, Report, Timeline

_MAX_PLACES = 5
_WIDTH = 100


def render(report: Report) -> str:
    chip = report["chip"]
    title = f"anynpu check: {printable(shlex.join(report['command']))}"
    parts = [title if chip is None else f"{title} (as {chip['name']})"]
    if report["findings"]:
        parts.append(describe(report["findings"]))
    if chip is not None and report["memory"]:
        parts.append("\n".join(_memory(report, chip["memory_bytes"])))
    parts.append(verdict(report))
    return "\n\n".join(parts)


def describe(groups: list[Group]) -> str:
    return "\n\n".join(_cause(places) for places in findings.by_cause(groups))


def verdict(report: Report) -> str:
    text = f"{counted(report['errors'], 'error')}, {counted(report['warnings'], 'warning')}."
    for by, words in (("waiver", "waived"), ("baseline", "in the baseline")):
        if count := sum(group["by"] == by for group in report.get("suppressed", [])):
            text += f" {counted(count, 'finding')} {words}."
    if report["script_status"] != 0:
        text += f" The script failed with status {report['script_status']}."
    if not (report["memory"] or report["findings"] or "suppressed" in report):
        text += " No process was seen to use an npu device."
    return text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def frequency(group: Group) -> str:
    text = "once" if group["count"] == 1 else counted(group["count"], "time")
    processes = len(group["processes"])
    return f"{text}, in {processes} processes" if processes > 1 else text


def location(frame: Frame) -> str:
    path = frame["file"].rpartition("-packages/")[2]
    with contextlib.suppress(FileNotFoundError):  # The program may have removed the directory.
        path = path.removeprefix(os.getcwd() + os.sep)
    return printable(f"{path}:{frame['line']}")


def peak(timeline: Timeline, capacity: int) -> str:
    used = timeline["peak_bytes"]
    return f"{size(used)} of {size(capacity)} ({used / capacity:.1%})"


def printable(text: str) -> str:
    """The user's text must not steer the terminal, nor fail to encode."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _cause(places: list[Group]) -> str:
    first = places[0]
    lines = [wrapped(f"{first['severity']}[{first['id']}]: {first['message']}", "")]
    for index, group in enumerate(places[:_MAX_PLACES]):
        lines += [""] * (index > 0)
        for evidence in group["evidence"]:
            lines.append(wrapped(printable(evidence["what"]), "  "))
            lines += _frames(evidence["frames"])
        lines.append(wrapped(f"Seen {frequency(group)}. Fix: {group['remedy']}", "  "))
    if len(places) > _MAX_PLACES:
        rest = counted(len(places) - _MAX_PLACES, "more place")
        lines += ["", f"  And at {rest}, which --json and --html list."]
    return "\n".join(lines)


def _frames(frames: list[Frame]) -> list[str]:
    lines = [
        f"    {location(frame)}: {printable(frame['source'])}".rstrip(": ") for frame in frames
    ]
    return lines or ["    (outside Python code)"]


def _memory(report: Report, capacity: int) -> list[str]:
    several = len({timeline["process"] for timeline in report["memory"]}) > 1
    lines = []
    for timeline in report["memory"]:
        owner = f" in {printable(timeline['process'])}" if several else ""
        where = "".join(f", at {location(frame)}" for frame in timeline["peak_frames"][-1:])
        lines.append(
            f"Peak memory of npu:{timeline['device']}{owner}: {peak(timeline, capacity)}{where}"
        )
    return lines


def wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
