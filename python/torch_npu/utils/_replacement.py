"""Replaces a file later as if it had been written now: whole, and not over a newer one."""

import contextlib
import ctypes
import logging
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

Write = Callable[[IO[bytes]], None]

_AT_FDCWD, _NO_REPLACE, _EXCHANGE = -100, 1, 2
_CLOCK_TICK_SECONDS = 0.01  # File times are no finer.
# By this process, for file systems that do not let it date a file back.
_last_written: dict[Path, object] = {}


def _rename(source: Path, target: Path, how: int) -> bool:
    """False if it failed, as it does on file systems that lack such a rename."""
    call = getattr(ctypes.CDLL(None), "renameat2", None)
    return call is not None and call(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), how) == 0


def _version(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_ino, status.st_size


class Replacement:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = path.with_name(f".{path.name[:50]}.{os.urandom(6).hex()}.partial")
        self._in_place = path.exists() and not path.is_file()  # A pipe or a device.
        if self._in_place:
            return
        try:  # Without a name, nothing is left of it if the process is killed.
            self._file = os.open(path.parent, os.O_WRONLY | os.O_TMPFILE, 0o666)
        except OSError:
            self._file = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._began = os.fstat(self._file).st_mtime_ns  # By the file system's own clock.
        self._earlier = _version(path)
        if self._earlier is not None and self._earlier[0] >= self._began:
            time.sleep(_CLOCK_TICK_SECONDS)  # Or writing it again might not change its time.

    def finish(self, write: Write) -> None:
        if self._in_place:
            with self._path.open("wb") as file:
                write(file)
            return
        try:
            with os.fdopen(self._file, "wb") as file:
                with contextlib.suppress(OSError):
                    os.chmod(self._file, stat.S_IMODE(self._path.stat().st_mode))
                write(file)
                # So that a replacement that began later, in any process, takes it for older.
                with contextlib.suppress(OSError):
                    os.utime(self._file, ns=(self._began, self._began - 1))
                os.fsync(self._file)
                if not self._partial.exists():  # Python follows the link only with a src_dir_fd.
                    os.link(f"/proc/self/fd/{self._file}", self._partial, src_dir_fd=self._file)
            mine = _version(self._partial)
            if self._put_in_place():
                _last_written[self._path] = mine
            else:
                logging.getLogger("torch_npu.save_async").warning(
                    "save_async left %s alone, since it was written again after the call",
                    self._path,
                )
        finally:
            self._partial.unlink(missing_ok=True)

    def _put_in_place(self) -> bool:
        if _rename(self._partial, self._path, _NO_REPLACE):
            return True
        if self._is_newer(self._path):
            return False
        swapped = _rename(self._partial, self._path, _EXCHANGE)
        overtaken = swapped and self._is_newer(self._partial)  # Just after we looked.
        if overtaken or not swapped:
            self._partial.replace(self._path)
        return not overtaken

    def _is_newer(self, path: Path) -> bool:
        now = _version(path)
        known = self._earlier, _last_written.get(self._path)
        return now not in known and now is not None and now[0] >= self._began
