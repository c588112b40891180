"""`anynpu check`: runs a script in a process of its own, and reports on it and its children."""

import argparse
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from anynpu import _cann
from anynpu._check import findings, mailbox, page, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [argument ...]"
    parser.add_argument("--chip", help="such as A2, A3, 950, 310P or Ascend910A")
    parser.add_argument("--devices", metavar="N", help="the number of virtual devices")
    parser.add_argument(
        "--waive", metavar="ID", action="append", default=[], help="switch off a rule; repeatable"
    )
    parser.add_argument("--json", metavar="FILE", type=_writable, help="write the report as JSON")
    parser.add_argument("--html", metavar="FILE", type=_writable, help="write it as one web page")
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
    command = _command(options)
    _configure(options)
    started = time.time()
    with tempfile.TemporaryDirectory(prefix="anynpu-check-", ignore_cleanup_errors=True) as folder:
        status = _wait_for([sys.executable, *command], {**os.environ, mailbox.VARIABLE: folder})
        notes = mailbox.Reader(Path(folder)).take()

    report = findings.make_report(command, status, started, notes)
    print(f"\n{terminal.render(report)}", file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.html:
        options.html.write_text(page.render(report), encoding="utf-8")
    return status or int(report["errors"] > 0)


def _command(options: argparse.Namespace) -> list[str]:
    if options.module:
        return ["-m", *options.module, *options.script]
    script: list[str] = options.script[options.script[:1] == ["--"] :]
    if not script:
        options.refuse("give a script, or -m and a module")
    if not os.path.exists(script[0]):
        options.refuse(f"there is no file {script[0]!r}")
    for output in (options.json, options.html):
        if output and output.exists() and output.samefile(script[0]):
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

    settings_error = ctypes.CDLL(str(_cann.home() / "lib64/libanynpu.so")).anynpu_settings_error
    settings_error.restype = ctypes.c_char_p
    if message := settings_error():
        options.refuse(os.fsdecode(message))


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
