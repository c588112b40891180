"""The ``anynpu`` command. A subcommand that needs torch imports it when it runs."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

from anynpu import _cann, _info
from anynpu._check import command as check
from anynpu._check import explain
from anynpu._record import command as record


def _env(_: argparse.Namespace) -> int:
    home = _cann.home()
    if any(separator in str(home) for separator in ":;"):
        raise OSError(f"LD_LIBRARY_PATH cannot hold a path with ':' or ';', such as {home}")
    libraries = shlex.quote(str(home / "lib64"))
    # The shell decides whether to extend the path, so the text can be saved and run repeatedly.
    script = (
        f"export ASCEND_HOME_PATH={shlex.quote(str(home))};\n"
        f'case "${{LD_LIBRARY_PATH-}}:" in {libraries}:*) ;;\n'
        f'*) export LD_LIBRARY_PATH={libraries}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" ;; esac\n'
    )
    sys.stdout.buffer.write(os.fsencode(script))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="anynpu", description="Run software written for Ascend NPUs on CPUs and NVIDIA GPUs."
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    check.add_arguments(
        commands.add_parser(
            "check",
            help="run a script, and report what would go wrong on Ascend",
            description="Runs a script with the sanitizer and all chip rules. The exit status is 0 "
            "if it is clean, 1 if errors were found, and the script's own if it fails.",
            allow_abbrev=False,
        )
    )
    record.add_arguments(
        commands.add_parser(
            "record",
            help="write a script that learns the operators' limits from a real chip",
            description="Writes a script that needs only torch and Huawei's torch_npu. Run on an "
            "Ascend machine, it writes a profile for ANYNPU_PROFILE.",
        )
    )
    explain.add_arguments(
        commands.add_parser("explain", help="describe a rule and its evidence, or list the rules")
    )
    commands.add_parser(
        "info", help="show the engine, chip, devices and versions, and why CUDA is or is not in use"
    ).set_defaults(run=lambda _: _info.run())
    commands.add_parser(
        "env",
        help="print shell commands that point builds and programs at the C API",
        description='eval "$(anynpu env)" sets ASCEND_HOME_PATH and LD_LIBRARY_PATH.',
    ).set_defaults(run=_env)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except OSError as error:
        print(f"anynpu: {error}", file=sys.stderr)
        return 1
