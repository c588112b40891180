"""Native PyTorch as a peer, in a process of its own: beside npu, backward() fails on cuda."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import ParamSpec, TypeVar
from unittest import mock

P = ParamSpec("P")
T = TypeVar("T")


def engine_device() -> str:
    """Activates npu in this process, and names the device that its engine runs on."""
    import torch_npu

    return "cuda" if torch_npu._C._engine_name() == "cuda" else "cpu"


class Process(ProcessPoolExecutor):
    """A new Python without npu. It loads the main script, which must import torch_npu late."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):
            self.submit(os.getpid)  # The first call starts it.

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self.submit(function, *args, **kwargs).result()


def microseconds(step: Callable[[], object], calls: int, synchronize: Callable[[], None]) -> float:
    """Times one turn. Both sides call from the same core, as virtual cores differ in speed."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        return (time.perf_counter() - start) / calls * 1e6
    finally:
        os.sched_setaffinity(0, cores)


def natively(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    with Process() as process:
        return process.call(function, *args, **kwargs)
