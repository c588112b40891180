"""A project's settings for the check: `[tool.anynpu.check]` in its pyproject.toml."""

import dataclasses
import os
import sys
from pathlib import Path
from typing import Any

from anynpu._check import rules
from anynpu._check.findings import Severity

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_KEYS = ("waive", "waive-by-path", "severity", "baseline")


class ConfigError(Exception):
    """Its message names the file and what is wrong in it."""


@dataclasses.dataclass(frozen=True)
class Config:
    root: Path  # What paths are relative to.
    waivers: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Ids by pattern.
    waived_everywhere: list[str] = dataclasses.field(default_factory=list)
    severities: dict[str, Severity] = dataclasses.field(default_factory=dict)
    baseline: Path | None = None

    def portable(self, file: str) -> str:
        """A source file's name, as it is on every machine that has the project."""
        _, installed, name = file.rpartition("-packages/")
        if installed or not os.path.isabs(file):
            return name
        return os.path.relpath(os.path.realpath(file), self.root)


def find(start: Path) -> Config:
    """From the nearest pyproject.toml that has a `tool.anynpu` table, in `start` or above it."""
    start = start.resolve()
    for folder in (start, *start.parents):
        if (file := folder / "pyproject.toml").is_file() and (table := _table(file)) is not None:
            return _parse(file, table)
    return Config(start)


def read(file: Path) -> Config:
    if (table := _table(file)) is None:
        raise ConfigError(f"{file}: there is no table [tool.anynpu.check]")
    return _parse(file, table)


def _table(file: Path) -> Any:
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool")
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not TOML in UTF-8: {error}") from None
    return tools.get("anynpu") if isinstance(tools, dict) else None


def _parse(file: Path, ours: Any) -> Config:
    def expect(key: str, value: Any, kind: type, example: str) -> Any:
        if not isinstance(value, kind):
            raise ConfigError(f"{file}: {key} must be like {example}, got {value!r}")
        return value

    def table(key: str, value: Any, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
        entries: dict[str, Any] = expect(key, value, dict, f"[{key}]")
        if keys and (unknown := [name for name in entries if name not in keys]):
            raise ConfigError(f"{file}: {key} has no key {unknown[0]!r}. Use {', '.join(keys)}")
        return entries

    def rule(key: str, name: Any) -> str:
        text: str = expect(key, name, str, '["max-rank"]').strip().lower()
        if text not in rules.by_id():
            raise ConfigError(f"{file}: {key}: {rules.why_unknown(text)}")
        return text

    def ids(key: str, names: Any) -> list[str]:
        listed = expect(key, names, list, '["max-rank"]')
        return [name if name == "*" else rule(key, name) for name in listed]

    name = "tool.anynpu.check"
    check = table(name, table("tool.anynpu", ours, ("check",)).get("check", {}), _KEYS)
    severities = table(f"{name}.severity", check.get("severity", {}))
    for key, level in severities.items():
        if level not in ("error", "warning"):
            raise ConfigError(f'{file}: severity.{key} must be "error" or "warning", got {level!r}')
    by_path = table(f"{name}.waive-by-path", check.get("waive-by-path", {}))
    baseline = expect("baseline", check.get("baseline", ""), str, '"anynpu-baseline.json"')
    root = file.resolve().parent
    return Config(
        root,
        waivers={
            os.path.normpath(pattern.replace("\\", "/")): ids(f"waive-by-path.{pattern!r}", names)
            for pattern, names in by_path.items()
        },
        waived_everywhere=ids("waive", check.get("waive", [])),
        severities={rule("severity", key): level for key, level in severities.items()},
        baseline=root / baseline if baseline else None,
    )
