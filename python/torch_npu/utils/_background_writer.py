"""One thread that writes files in order, each either whole or not at all."""

import contextlib
import errno
import logging
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_npu import _C
from torch_npu.utils._error_code import ErrCode, pta_error
from torch_npu.utils._replacement import Replacement, Write

# Each pending write holds a snapshot, so a caller that gets this far ahead of the disk waits.
_MAX_PENDING = 4


class _Writer:
    def __init__(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._thread = ThreadPoolExecutor(1, "save_async")
        self._room = threading.Semaphore(_MAX_PENDING)
        self.pending: list[Path] = []
        self.failures: list[tuple[Path, str]] = []  # Until they are raised.
        # Unlike an exit handler, this also runs in multiprocessing's forked workers.
        multiprocessing.util.Finalize(None, self.finish, exitpriority=0)

    def submit(self, path: Path, prepare: Callable[[], Write]) -> None:
        self._room.acquire()
        try:
            job = self._job(path, prepare())
        except BaseException:
            self._room.release()
            raise
        self.pending.append(path)
        try:
            self._thread.submit(job)
        except RuntimeError:  # Python is shutting down, and ignores what an exit handler raises.
            self.wait()
            job()
            self.finish()

    def _job(self, path: Path, write: Write) -> Callable[[], None]:
        replacement = Replacement(path)

        def job() -> None:
            try:
                replacement.finish(write)
            except Exception as error:
                message = f"save_async failed to write {path}: {error}"
                self.failures.append((path, message))
                logging.getLogger("torch_npu.save_async").error(message)
            finally:
                self.pending.remove(path)
                self._room.release()

        return job

    def wait(self) -> None:
        try:
            self._thread.submit(int).result()
        except RuntimeError:
            self._thread.shutdown()

    def raise_failures(self, found: list[tuple[Path, str]]) -> None:
        for failure in found:
            with contextlib.suppress(ValueError):  # Another thread is raising it too.
                self.failures.remove(failure)
        if found:
            raise RuntimeError("\n".join(text for _, text in found) + pta_error(ErrCode.SYSCALL))

    def finish(self) -> None:
        self.wait()
        while self.failures:
            _C._fail_at_exit(self.failures.pop(0)[1])


_writers: dict[int, _Writer] = {}  # By process, since a fork leaves the thread behind.


def submit(destination: Any, prepare: Callable[[], Write]) -> None:
    """Calls `prepare` now, and its result with the open file. Then raises earlier failures."""
    writer = _writers.get(os.getpid()) or _writers.setdefault(os.getpid(), _Writer())
    earlier = list(writer.failures)
    if isinstance(destination, str | os.PathLike):
        path = Path(destination).resolve()
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "save_async: f is a directory", str(path))
        if not path.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "save_async: no such directory", str(path.parent))
        writer.submit(path, prepare)
    elif callable(getattr(destination, "write", None)):
        prepare()(destination)  # At once, since its owner may go on to close, move or read it.
    else:
        raise TypeError(f"save_async: f must be a path or a file, got {type(destination)}")
    writer.raise_failures(earlier)


def wait(name: str | os.PathLike[str] | None = None) -> None:
    """Returns when the writes to that path, or else all, have ended. Raises their failures."""
    if (writer := _writers.get(os.getpid())) is not None:
        path = None if name is None else Path(name).resolve()
        if path is None or path in writer.pending:
            writer.wait()
        writer.raise_failures([one for one in writer.failures if path in (None, one[0])])
