"""A graph, and the context that captures one."""

import contextlib
import json
import os
from typing import Any

import torch

from torch_npu import _C, _warnings
from torch_npu.npu import _task_groups, streams
from torch_npu.npu._auto_dispatch import AutoDispatch
from torch_npu.npu._cuda_segments import CudaSegments
from torch_npu.npu._devices import current_device, synchronize
from torch_npu.npu._host_state import HostState
from torch_npu.npu._pools import CudaPool, Pool, PoolHandle, graph_pool_handle
from torch_npu.utils._error_code import ErrCode, graph_error

_MODES = ("global", "thread_local", "relaxed")  # As CaptureMode numbers them.


def _error(message: str, code: ErrCode = ErrCode.PARAM) -> RuntimeError:
    return RuntimeError(message + graph_error(code))


def is_current_stream_capturing() -> bool:
    return _C._npu_isCurrentStreamCapturing()


class NPUGraph:
    """Work that was captured from a stream, with the addresses of its tensors."""

    def __init__(self) -> None:
        self._graph: _C._Graph | None = None
        self._host_state: HostState | None = None
        self._pool: Pool | None = None
        self._capture_stream: torch.Stream | None = None
        self.auto_dispatch_capture = False
        self.graph_dispatch_mode = AutoDispatch()

    def capture_begin(
        self, pool: PoolHandle | None = None, capture_error_mode: str = "global"
    ) -> None:
        """Starts capturing the current stream, which must not be the default one."""
        if self._graph is not None:
            raise _error("This NPUGraph already owns a captured graph: reset() it, or make another")
        if capture_error_mode not in _MODES:
            raise _error(f"capture_error_mode must be one of {_MODES}, got {capture_error_mode!r}")
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise _error(
                "Graphs cannot be captured under TASK_QUEUE_ENABLE=2: set it to 0 or 1",
                ErrCode.NOT_SUPPORT,
            )
        memory = Pool.of(graph_pool_handle() if pool is None else pool, current_device())
        mode = _MODES.index(capture_error_mode)
        if isinstance(memory.engine, CudaPool):
            segments = CudaSegments(memory.engine, capture_error_mode == "global")
            self._graph = _C._Graph.on_cuda(mode, segments)
        else:
            self._graph = _C._Graph.on_host(mode, memory.engine)
        self._host_state = HostState(self._graph)
        torch.clear_autocast_cache()  # Each replay must cast the weights anew.
        self._pool, self._capture_stream = memory, streams.current_stream()
        memory.users.add(self)

    def capture_end(self) -> None:
        if self._capture_stream is None or self._host_state is None:
            raise _error("capture_end: the graph is not being captured")
        if streams.current_stream() != self._capture_stream:
            raise _error("Capture must end on the same stream it began on")
        try:
            self._end_capture()
        except BaseException:
            self.reset()
            raise
        self._host_state.settle(kept=True)

    def _end_capture(self) -> None:
        if self._graph is None or self._host_state is None or self._capture_stream is None:
            return
        self._capture_stream = None
        torch.clear_autocast_cache()  # The captured casts have no values yet.
        _task_groups.abandon(self._graph)
        try:
            self._graph.end()
        finally:
            self._host_state.end(self._graph)

    def replay(self) -> None:
        """Launches the captured work on the current stream."""
        if self._graph is None or self._host_state is None:
            raise _error("replay needs a preceding successful capture")
        self._host_state.check()
        self._graph.replay()

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        """Gives attention operators their lengths for one replay: a dict each, or one for all."""
        if not self.auto_dispatch_capture:
            raise _error("update needs a graph that was captured with auto_dispatch_capture=True")
        self.graph_dispatch_mode.update(cpu_update_input)

    def reset(self) -> None:
        """Drops the graph, or the capture in progress, and lets go of the pool."""
        with contextlib.suppress(RuntimeError):
            self._end_capture()
        if self._host_state is not None:
            self._host_state.settle(kept=False)
        if self._pool is not None:
            self._pool.users.discard(self)
        self._graph = self._host_state = self._pool = None
        self.auto_dispatch_capture = False
        self.graph_dispatch_mode = AutoDispatch()

    def pool(self) -> PoolHandle:
        """A token that lets another capture share this graph's memory."""
        if self._pool is None:
            raise _error("pool needs a preceding successful capture")
        return self._pool.handle

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Optional: a capture finds the generators that it uses."""
        if generator.device.type != "npu":
            raise _error(f"Expected a npu generator, got one on {generator.device}", ErrCode.TYPE)

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Writes the graph's steps as JSON."""
        if self._graph is None:
            _warnings.warn("debug_dump writes nothing without a preceding successful capture.")
            return
        with open(debug_path, "w") as file:
            json.dump({"format_version": 1, "steps": self._graph.describe()}, file, indent=2)

    def super_kernel_optimize(
        self,
        optimize_options: dict[str, Any] | None = None,
        debug_options: dict[str, Any] | None = None,
    ) -> None:
        """Needs Ascend hardware: warns once, and does nothing."""
        _warnings.warn_no_effect("super_kernel_optimize")


class graph:
    """A context whose work is captured, on `stream` or on a side stream."""

    _default_streams: dict[int, torch.Stream] = {}  # noqa: RUF012

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: PoolHandle | None = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        self.npu_graph = npu_graph
        self.pool = pool
        self.capture_stream = self._default_stream() if stream is None else stream
        self.auto_dispatch_capture = auto_dispatch_capture
        self.capture_error_mode = capture_error_mode

    @classmethod
    def _default_stream(cls) -> torch.Stream:
        """Always the same, since a pool reuses a block only on the stream that it came from."""
        if current_device() not in cls._default_streams:
            cls._default_streams[current_device()] = streams.Stream()
        return cls._default_streams[current_device()]

    def __enter__(self) -> None:
        synchronize(self.capture_stream.device)
        torch._C._accelerator_emptyCache()  # A pool cannot use what is cached.
        with contextlib.ExitStack() as stack:
            stack.enter_context(streams.stream(self.capture_stream))
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
            self.npu_graph.auto_dispatch_capture = self.auto_dispatch_capture
            if self.auto_dispatch_capture:
                stack.enter_context(self.npu_graph.graph_dispatch_mode)
            self._stack = stack.pop_all()

    def __exit__(self, error_type: type[BaseException] | None, *_error: object) -> None:
        with self._stack:
            if error_type is None:
                self.npu_graph.capture_end()
            else:
                self.npu_graph.reset()
