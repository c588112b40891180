"""Makes a process fail if its work on the device has failed, and nothing has raised the error."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys

from torch_npu import _C


def install() -> None:
    # The runtime then comes before the destructors of every library that has been loaded since.
    atexit.register(_C._finish_work_at_exit)
    _watch_worker()
    multiprocessing.util.register_after_fork(_C, lambda _: _watch_worker())


def _watch_worker() -> None:
    multiprocessing.util.Finalize(None, _end_forked_worker, exitpriority=-sys.maxsize)


def _end_forked_worker() -> None:
    """Such a worker ends without running exit handlers."""
    spawned = multiprocessing.get_start_method(allow_none=True) == "spawn"
    if spawned or multiprocessing.parent_process() is None or sys.exc_info()[0] is not None:
        return
    if status := _C._finish_work(0):
        sys.stdout.flush()
        os._exit(status)
