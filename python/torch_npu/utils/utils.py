"""Log lines in torch_npu's form."""

import os
import time

from torch_npu._warnings import should_warn


def _should_print_warning() -> bool:
    """For clients that print on the first rank only."""
    return should_warn() and os.environ.get("RANK", "0") == "0"


def _print_log(level: str, message: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')}({os.getpid()})-[{level}] {message}", flush=True)


def _print_info_log(info_msg: str) -> None:
    _print_log("INFO", info_msg)


def _print_warn_log(warn_msg: str) -> None:
    _print_log("WARNING", warn_msg)


def _print_error_log(error_msg: str) -> None:
    _print_log("ERROR", error_msg)
