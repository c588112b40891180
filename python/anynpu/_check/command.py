"""`anynpu check`: runs a script in a process of its own, and reports on it and its children."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from anynpu._check import config, findings, mailbox, page, policy, rules, sarif, terminal
from anynpu._check.baseline import Baseline
from anynpu._check.config import Config, ConfigError
from anynpu._check.findings import Group, Notes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [argument ...]"
    parser.add_argument("--chip", help="such as A2, A3, 950, 310P or Ascend910A")
    parser.add_argument("--devices", metavar="N", help="the number of virtual devices")
    parser.add_argument(
        "--waive", metavar="ID", action="append", default=[], help="switch off a rule; repeatable"
    )
    parser.add_argument("--json", metavar="FILE", type=_writable, help="write the report as JSON")
    parser.add_argument("--html", metavar="FILE", type=_writable, help="write it as one web page")
    parser.add_argument("--sarif", metavar="FILE", type=_writable, help="write it as SARIF 2.1.0")
    parser.add_argument(
        "--config", metavar="FILE", type=Path, help="in place of the nearest pyproject.toml"
    )
    parser.add_argument(
        "--update-baseline", action="store_true", help="accept this run's findings as known"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    parser.set_defaults(run=run, refuse=parser.error)


def _writable(name: str) -> Path:
    """Checked before the run, which may be long."""
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{name!r} must be a file in a directory that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{name!r} cannot be written")
    return path


def run(options: argparse.Namespace) -> int:
    try:
        return _check(options)
    except ConfigError as error:
        print(f"anynpu check: {terminal.printable(str(error))}", file=sys.stderr)
        return 2


def _check(options: argparse.Namespace) -> int:
    command = _command(options)
    _configure(options)
    project = config.read(options.config) if options.config else config.find(Path.cwd())
    _check_baseline_path(options, project)
    baseline = Baseline(project, must_exist=not options.update_baseline)
    started = time.time()
    with tempfile.TemporaryDirectory(prefix="anynpu-check-", ignore_cleanup_errors=True) as folder:
        status = _wait_for([sys.executable, *command], {**os.environ, mailbox.VARIABLE: folder})
        notes = mailbox.Reader(Path(folder)).take()

    found, name = findings.groups_in(notes), _name_of_run(command, notes, project)
    groups, suppressed = policy.judge(found, project, baseline)
    remark = None
    if options.update_baseline and status != 0:
        remark = "The baseline is unchanged, because the script failed."
    elif options.update_baseline and project.baseline:
        known: list[Group] = [group for group in suppressed if group["by"] == "baseline"]
        baseline.store(project.baseline, name, groups + known)
        groups, suppressed = policy.judge(found, project, Baseline(project))
        remark = f"Wrote {project.baseline}."
    elif status == 0 and (gone := baseline.count_gone(name)):
        count = terminal.counted(gone, "finding")
        remark = f"Not seen: {count} of the baseline, which --update-baseline drops."

    report = findings.make_report(command, status, started, notes, groups)
    if suppressed:
        report["suppressed"] = suppressed
    print(f"\n{terminal.render(report)}", file=sys.stderr)
    if remark:
        print(terminal.printable(remark), file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.html:
        options.html.write_text(page.render(report), encoding="utf-8")
    if options.sarif:
        options.sarif.write_text(sarif.render(report, project))
    return status or int(report["errors"] > 0)


def _name_of_run(command: list[str], notes: list[Notes], project: Config) -> str:
    """With its arguments: a run of some tests must not drop what the baseline has of the others."""
    words = [project.portable(os.path.abspath(w)) if os.path.exists(w) else w for w in command]
    return shlex.join(words) + "".join(f" as {one['chip']['name']}" for one in notes[:1])


def _outputs(options: argparse.Namespace) -> list[Path]:
    return [path for path in (options.json, options.html, options.sarif) if path]


def _check_baseline_path(options: argparse.Namespace, project: Config) -> None:
    if project.baseline is None:
        if options.update_baseline:
            options.refuse(
                '--update-baseline needs baseline = "FILE" in [tool.anynpu.check] of pyproject.toml'
            )
        return
    if any(output.resolve() == project.baseline.resolve() for output in _outputs(options)):
        options.refuse(f"the report would overwrite the baseline {str(project.baseline)!r}")
    if options.update_baseline:
        try:
            _writable(str(project.baseline))
        except argparse.ArgumentTypeError as error:
            options.refuse(f"the baseline {error}")


def _command(options: argparse.Namespace) -> list[str]:
    if options.module:
        return ["-m", *options.module, *options.script]
    script: list[str] = options.script[options.script[:1] == ["--"] :]
    if not script:
        options.refuse("give a script, or -m and a module")
    if not os.path.exists(script[0]):
        options.refuse(f"there is no file {script[0]!r}")
    for output in _outputs(options):
        if output.exists() and output.samefile(script[0]):
            options.refuse(f"the report would overwrite the script {script[0]!r}")
    return script


def _configure(options: argparse.Namespace) -> None:
    for variable, value in (("ANYNPU_CHIP", options.chip), ("ANYNPU_DEVICES", options.devices)):
        if value is not None:
            os.environ[variable] = value
    os.environ["ANYNPU_WAIVE"] = ",".join([os.environ.get("ANYNPU_WAIVE", ""), *options.waive])
    os.environ["ANYNPU_RULES"] = "enforce"
    # With this set, `import torch` alone brings the device even on a machine with a GPU.
    os.environ["ANYNPU_ENGINE"] = os.environ.get("ANYNPU_ENGINE", "").strip() or "auto"

    if message := rules.settings_error():
        options.refuse(message)


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Signals end the script, not the report. Returns the status as a shell would."""
    process = subprocess.Popen(command, env=environment, close_fds=False)

    def pass_on(number: int, _frame: object) -> None:
        if number != signal.SIGINT or not _in_foreground():  # There, Ctrl-C reaches it too.
            process.send_signal(number)

    earlier = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    status = process.wait()
    for number, handler in earlier.items():
        signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as tty:
            return os.tcgetpgrp(tty.fileno()) == os.getpgrp()
    except OSError:
        return False
