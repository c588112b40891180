"""Findings that a project knows of. They are told by their lines' text, since numbers shift."""

import collections
import json
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from anynpu._check import findings
from anynpu._check.config import Config, ConfigError
from anynpu._check.findings import Group

FORMAT_VERSION = 1

Fingerprint = tuple[str, ...]  # A rule's id, then the lines.


def fingerprint(group: Group, config: Config) -> Fingerprint:
    return group["id"], *(
        f"{config.portable(frame['file'])} in {frame['function']}: {frame['source']}"
        for evidence in group["evidence"]
        for frame in evidence["frames"]
    )


class Baseline:
    """It has a part for each program and chip, so that several jobs can share one file."""

    def __init__(self, config: Config, must_exist: bool = True) -> None:
        self._config = config
        self._runs: dict[str, list[Fingerprint]] = {}
        if config.baseline and (must_exist or config.baseline.exists()):
            self._runs = _read(config.baseline)
        self._allowed = collections.Counter[Fingerprint]()
        for known in self._runs.values():
            self._allowed |= collections.Counter(known)
        self._seen: dict[Fingerprint, set[Hashable]] = {}

    def knows(self, group: Group) -> bool:
        """A second line with the text of a known one is new."""
        mark, place = fingerprint(group, self._config), findings.place_of(group)
        places = self._seen.setdefault(mark, set())
        if len(places) < self._allowed[mark]:
            places.add(place)
        return place in places

    def count_gone(self, run: str) -> int:
        seen = collections.Counter({mark: len(places) for mark, places in self._seen.items()})
        return (collections.Counter(self._runs.get(run, [])) - seen).total()

    def store(self, path: Path, run: str, groups: Iterable[Group]) -> None:
        """Replaces that run's part, and the file in one step."""
        runs = _read(path) if path.exists() else {}  # Another job may have written it meanwhile.
        runs[run] = sorted(fingerprint(group, self._config) for group in groups)
        stored = {
            name: [{"id": mark[0], "lines": mark[1:]} for mark in marks]
            for name, marks in sorted(runs.items())
            if marks
        }
        text = json.dumps({"format_version": FORMAT_VERSION, "runs": stored}, indent=1) + "\n"
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.write_text(text)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _read(path: Path) -> dict[str, list[Fingerprint]]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format_version is {stored['format_version']!r}")
        return {run: [_entry(one) for one in known] for run, known in stored["runs"].items()}
    except FileNotFoundError:
        raise ConfigError(
            f"the baseline {path} does not exist. `anynpu check --update-baseline` writes it"
        ) from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ConfigError(f"{path} is not a baseline of version {FORMAT_VERSION}: {why}") from None


def _entry(stored: Any) -> Fingerprint:
    mark = tuple([stored["id"]] + stored["lines"])
    if not all(isinstance(part, str) for part in mark):
        raise ValueError(f"an id and its lines must be text, got {stored!r}")
    return mark
