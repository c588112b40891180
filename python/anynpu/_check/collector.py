"""The part of a check that runs inside each checked process."""

import atexit
import collections
import multiprocessing.util
import os
import threading
import time
from collections.abc import Hashable
from pathlib import Path

from anynpu._check import findings, mailbox
from anynpu._check.findings import Finding, Group, Timeline
from torch_npu import _C, _watch


class Collector:
    """Counts findings by place. It posts them as they come: a process may not live to its exit."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._started = time.time()
        self._running = False
        self._unposted: dict[Hashable, Group]
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)
        # Forked workers end without running atexit functions.
        multiprocessing.util.register_after_fork(self, Collector._post_at_worker_exit)

    def start(self) -> None:
        self._running = True
        _watch.start(self._receive, collects=True)
        _C._watch_memory(True)
        atexit.register(self.stop)
        self.post()

    def stop(self) -> None:
        self.post()
        self._running = False
        atexit.unregister(self.stop)
        _watch.stop(self._receive)
        _C._watch_memory(False)

    def post_if_changed(self) -> None:
        if self._unposted:
            self.post()

    def post(self) -> None:
        if not self._running:
            return
        with self._lock:
            unposted, self._unposted = self._unposted, {}
            chip = _C._chip()
            mailbox.post(
                self._directory,
                {
                    "author": self._name,
                    "chip": {"name": chip.name, "memory_bytes": chip.memory_bytes},
                    "engine": _C._engine_name(),
                    "findings": list(unposted.values()),
                    "memory": self._timelines(),
                },
            )

    def _begin_process(self) -> None:
        self._name = f"{os.getpid()}-{time.time_ns()}"
        self._counts = collections.Counter[Hashable]()
        self._unposted = {}
        self._lock: threading.RLock = threading.RLock()  # A tensor can be freed anywhere.

    def _post_at_worker_exit(self) -> None:
        def post_if_used() -> None:
            if self._unposted or _C._memory_timelines():
                self.post()

        multiprocessing.util.Finalize(None, post_if_used, exitpriority=0)

    def _receive(self, finding: Finding) -> None:
        with self._lock:
            place = findings.place_of(finding)
            if place in self._unposted:
                self._unposted[place]["count"] += 1
            else:
                self._unposted[place] = findings.group_of(finding, _process())
            self._counts[place] += 1
            if self._counts[place].bit_count() == 1:
                self.post()

    def _timelines(self) -> list[Timeline]:
        timelines: list[Timeline] = _C._memory_timelines()
        for timeline in timelines:
            timeline["process"] = _process()
            timeline["start_seconds"] = self._started
            timeline["peak_frames"] = findings.with_source(timeline["peak_frames"])
        return timelines


def _process() -> str:
    rank = os.environ.get("RANK")
    return f"rank {rank}" if rank else f"process {os.getpid()}"
