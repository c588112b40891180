"""Writes the recording script, or compares a profile with the table."""

import argparse
import os
import shlex
import sys
from collections import defaultdict
from pathlib import Path

_IN_WORDS = {
    "accepts": "accepts",
    "warns": "warns",
    "falls-back": "runs on the CPU",
    "refuses": "refuses",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "script", nargs="?", type=Path, help="the file to write (default: record_ascend.py)"
    )
    action.add_argument(
        "--diff",
        nargs="?",
        const="",
        metavar="PROFILE",
        help="show where a profile (default: ANYNPU_PROFILE) differs from anynpu's table",
    )
    parser.set_defaults(run=_run, refuse=parser.error)


def _run(options: argparse.Namespace) -> int:
    if options.diff is None:
        return _write_script(options.script or Path("record_ascend.py"))
    path = options.diff or os.environ.get("ANYNPU_PROFILE", "").strip()
    if not path:
        options.refuse("--diff needs a profile: name one, or set ANYNPU_PROFILE")
    # Only the table is needed, and PyTorch would wrap the error for a bad setting in its own.
    os.environ.pop("ANYNPU_PROFILE", None)
    os.environ.update(
        ANYNPU_ENGINE="host", TORCH_DEVICE_BACKEND_AUTOLOAD="0", TORCH_NPU_COMPACT_ERROR_OUTPUT="1"
    )
    try:
        print("\n".join(_differences(path)))
    except (ImportError, RuntimeError, ValueError) as error:
        print(f"anynpu: {error}", file=sys.stderr)
        return 1
    return 0


def _write_script(path: Path) -> int:
    text = Path(__file__).with_name("script.py").read_bytes()
    if path.exists() and not (path.is_file() and path.read_bytes() == text):
        raise FileExistsError(f"{path} exists. Remove it, or name another file")
    path.write_bytes(text)
    print(f"Wrote {path}. On the Ascend machine, run: python {shlex.quote(path.name)}")
    return 0


def _differences(path: str) -> list[str]:
    from anynpu import _limits
    from torch_npu import _C

    profile = _C._read_profile(os.fsencode(path))
    chip = os.environ.get("ANYNPU_CHIP", "").strip() or profile["chip"]
    differing: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    calls = 0
    for name, outcomes in profile["operators"].items():
        for outcome, dtypes in outcomes.items():
            calls += len(dtypes)
            for dtype in dtypes:
                if (verdict := _limits.verdict(name, dtype, chip)) != outcome:
                    differing[name, _IN_WORDS[verdict], _IN_WORDS[outcome]].append(dtype)

    rows = [(*key, " ".join(dtypes)) for key, dtypes in differing.items()]
    width = max(len(row[0]) for row in [("operator",), *rows])
    lines = [
        f"{name:<{width}}  {table:<15}  {seen:<15}  {dtypes}"
        for name, table, seen, dtypes in [("operator", "table", "profile", "dtypes"), *rows]
    ]
    return [
        *(lines if rows else []),
        f"{sum(map(len, differing.values()))} of {calls} calls on {profile['chip']} with CANN "
        f"{profile['cann'] or 'unknown'} differ from the table for {chip}.",
    ]
