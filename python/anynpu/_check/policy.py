"""Which findings count, and for how much."""

import fnmatch
from collections.abc import Iterable

from anynpu._check import rules
from anynpu._check.baseline import Baseline
from anynpu._check.config import Config
from anynpu._check.findings import Evidence, Group, Suppressed


def judge(
    groups: Iterable[Group], config: Config, baseline: Baseline
) -> tuple[list[Group], list[Suppressed]]:
    """Those that count, errors first, and the others."""
    counted: list[Group] = []
    suppressed: list[Suppressed] = []
    for found in groups:
        default = rules.severity_of(found["id"], found["severity"])
        group: Group = {**found, "severity": config.severities.get(found["id"], default)}
        if _is_waived(group, config):
            suppressed.append({**group, "by": "waiver"})
        elif baseline.knows(group):
            suppressed.append({**group, "by": "baseline"})
        else:
            counted.append(group)
    return sorted(counted, key=lambda group: group["severity"] != "error"), suppressed


def _is_waived(group: Group, config: Config) -> bool:
    """A race needs both of its accesses waived."""

    def names_it(ids: list[str]) -> bool:
        return group["id"] in ids or "*" in ids

    def lies_within(evidence: Evidence) -> bool:
        files = [config.portable(frame["file"]) for frame in evidence["frames"]]
        return any(_matches(file, pattern) for file in files for pattern in patterns)

    patterns = [pattern for pattern, ids in config.waivers.items() if names_it(ids)]
    placed = [evidence for evidence in group["evidence"] if evidence["frames"]]
    return names_it(config.waived_everywhere) or (bool(placed) and all(map(lies_within, placed)))


def _matches(file: str, pattern: str) -> bool:
    """`*` crosses folders, `**/` may stand for none, and a folder stands for all that it holds."""
    forms = {pattern, pattern.replace("**/", "")}
    return any(fnmatch.fnmatchcase(file, form + tail) for form in forms for tail in ("", "/*"))
