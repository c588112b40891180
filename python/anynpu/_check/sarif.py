"""A report as SARIF 2.1.0, which code-scanning services show beside the lines."""

import hashlib
import json
import os
import shlex
import urllib.parse
from pathlib import Path
from typing import Any

from anynpu._check import baseline, findings, rules
from anynpu._check.config import Config
from anynpu._check.findings import Frame, Group, Report
from anynpu._check.terminal import printable

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_Object = dict[str, Any]


def render(report: Report, config: Config) -> str:
    """Waived findings are left out, and the baseline's are marked as suppressed."""
    folders = (config.root, *config.root.parents)
    root = next((folder for folder in folders if (folder / ".git").exists()), config.root)
    known = [group for group in report.get("suppressed", []) if group["by"] == "baseline"]
    groups: list[Group] = [*report["findings"], *known]
    causes = [places[0] for places in findings.by_cause(groups)]
    indices = {cause["id"]: index for index, cause in enumerate(causes)}
    # Services drop a result that has no place.
    program = (
        str(config.root / "pyproject.toml")
        if report["command"][0] == "-m"
        else report["command"][0]
    )
    anywhere = _location({"file": program, "line": 1, "function": "", "source": ""}, root)
    results = [_result(group, indices[group["id"]], config, root, anywhere) for group in groups]
    for result in results[len(report["findings"]) :]:
        result["suppressions"] = [{"kind": "external", "justification": "In the baseline."}]
    run = {
        "tool": {"driver": {"name": "anynpu", "rules": [_rule(cause) for cause in causes]}},
        "invocations": [
            {
                "commandLine": printable(shlex.join(report["command"])),
                "executionSuccessful": report["script_status"] == 0,
                "exitCode": report["script_status"],
            }
        ],
        "originalUriBaseIds": {"SRCROOT": {"uri": root.as_uri().rstrip("/") + "/"}},
        "results": results,
        "properties": {"chip": report["chip"] and report["chip"]["name"]},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _rule(cause: Group) -> _Object:
    rule = rules.by_id().get(cause["id"])
    return {
        "id": cause["id"],
        "shortDescription": _message(cause["message"]),
        "help": _message(
            f"{(rule.remedy if rule else cause['remedy'])} See `anynpu explain {cause['id']}`."
        ),
        "defaultConfiguration": {"level": rule.severity if rule else cause["severity"]},
    }


def _result(group: Group, rule: int, config: Config, root: Path, anywhere: _Object) -> _Object:
    places = [
        {**_location(frame, root), "message": _message(evidence["what"])}
        for evidence in group["evidence"]
        for frame in evidence["frames"]
    ]
    seen = "; ".join(evidence["what"] for evidence in group["evidence"])
    mark = json.dumps(baseline.fingerprint(group, config)).encode()
    return {
        "ruleId": group["id"],
        "ruleIndex": rule,
        "level": group["severity"],
        "message": _message(f"{group['message']} Seen: {seen}. Fix: {group['remedy']}"),
        "locations": places[-1:] or [anywhere],  # The user's own line of the last access.
        "relatedLocations": [{"id": index, **place} for index, place in enumerate(places[:-1])],
        "occurrenceCount": group["count"],
        "partialFingerprints": {"anynpuLines/v1": hashlib.sha256(mark).hexdigest()},
    }


def _location(frame: Frame, root: Path) -> _Object:
    path = Path(os.path.realpath(frame["file"]))
    artifact = {"uri": path.as_uri()}
    if path.is_relative_to(root):
        relative = urllib.parse.quote(os.fsencode(path.relative_to(root)))
        artifact = {"uri": relative, "uriBaseId": "SRCROOT"}
    region = {
        "startLine": max(frame["line"] or 0, 1),
        "snippet": {"text": printable(frame["source"])},
    }
    return {"physicalLocation": {"artifactLocation": artifact, "region": region}}


def _message(text: str) -> _Object:
    """In SARIF, braces are placeholders and `[text](target)` is a link."""
    return {"text": printable(text).replace("{", "{{").replace("}", "}}").replace("](", "] (")}
