"""One profiling cycle: PyTorch's profiler, the streams' timeline and the marks, together."""

import dataclasses
import gc
import os
import threading
import time
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from torch_npu import _C, _machine, npu
from torch_npu.npu import _ranges
from torch_npu.profiler import _kineto
from torch_npu.profiler._recording import Mark, Recording
from torch_npu.profiler.experimental_config import ProfilerLevel, _ExperimentalConfig

__all__ = ["supported_activities"]

_exclusive = threading.Lock()


def supported_activities() -> set[ProfilerActivity]:
    return {ProfilerActivity.CPU, ProfilerActivity.PrivateUse1}


def _synchronize() -> None:
    for device in _C._devices_in_use():
        npu.synchronize(device)


@dataclasses.dataclass(frozen=True)
class _Options:
    host: bool
    device: bool
    record_shapes: bool
    profile_memory: bool
    with_stack: bool
    with_flops: bool
    with_modules: bool


class _Cycle:
    """Making one warms the profiler up. It must then be started and stopped."""

    def __init__(self, options: _Options, config: _ExperimentalConfig) -> None:
        self._options, self._config = options, config
        self._kernels = options.device and config._profiler_level != ProfilerLevel.Level_none
        self._on_gpu = _C._engine_name() == "cuda"
        self._collections: list[Mark] = []
        self._collection_start = 0
        self._root = torch.profiler.record_function(_kineto.ROOT_RANGE)
        self.started = False
        self._earlier_error: RuntimeError | None = None

        if torch.autograd._profiler_enabled() or not _exclusive.acquire(blocking=False):
            raise RuntimeError("another profiler is running")
        try:
            npu.init()
            # Operators are always recorded, as they give the kernels their names.
            self.pytorch = torch.autograd.profiler.profile(
                use_device="cuda" if self._on_gpu and self._kernels else None,
                use_kineto=True,
                record_shapes=options.record_shapes,
                profile_memory=options.profile_memory,
                with_stack=options.with_stack or options.with_modules,
                with_flops=options.with_flops,
            )
            self.pytorch._prepare_trace()
        except BaseException:
            _exclusive.release()
            raise

    def start(self) -> None:
        if self._on_gpu:  # Or the kernels of earlier steps that are still queued would count.
            try:
                _synchronize()
            except RuntimeError as error:
                self._earlier_error = error
        _C._take_memory_notes(self._options.profile_memory)
        self.pytorch._start_trace()
        self._root.__enter__()
        self.started = True
        _C._start_timeline()
        if self._config._mstx:
            _ranges.start_recording(self._config._keeps_domain)
        if self._config._gc_detect_threshold is not None:
            gc.callbacks.append(self._on_collection)

    def stop(self) -> Recording:
        """Raises the error of queued work, as any synchronisation does, but stops even so."""
        try:
            if self._earlier_error is not None:
                raise self._earlier_error
            _synchronize()
        finally:
            if self._on_collection in gc.callbacks:
                gc.callbacks.remove(self._on_collection)
            ranges = _ranges.stop_recording()
            spans = _C._stop_timeline()
            _exclusive.release()
            self._root.__exit__(None, None, None)
            self.pytorch.__exit__(None, None, None)
            notes = _C._take_memory_notes(False)

        recording = Recording(
            pid=os.getpid(),
            processor="GPU" if self._on_gpu else "CPU",
            measured_on=_machine.backing(npu.current_device()),
            shows_host=self._options.host,
            shows_device=self._kernels,
            shows_memory=self._options.profile_memory,
            shows_details=self._kernels and self._config._profiler_level != ProfilerLevel.Level0,
            marks=[Mark(*mark) for done in ranges for mark in done.marks()] + self._collections,
        )
        _kineto.fill(recording, self.pytorch.kineto_results, spans, self._options.with_stack)
        _kineto.add_notes(recording, notes)
        if not self._kernels:
            recording.kernels = []
        return recording

    def _on_collection(self, phase: str, _info: dict[str, Any]) -> None:
        start, now = self._collection_start, time.time_ns()
        if phase == "start":
            self._collection_start = now
        elif start and now - start >= (self._config._gc_detect_threshold or 0) * 1e6:
            thread = threading.get_native_id()
            self._collections.append(Mark("GC", "Python GC", None, thread, start, now))
