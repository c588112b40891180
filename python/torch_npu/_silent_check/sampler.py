"""Brings norms of device tensors to the host in batches, and never waits for them."""

import atexit
import collections
import functools
import threading
from collections.abc import Callable, Iterable

import torch

from torch_npu import _C, npu

Judge = Callable[[float], object]

DTYPES = (torch.float32, torch.bfloat16)


class Sampler:
    """Gives each norm to its judge once it has arrived, which on a GPU is usually a step later."""

    def __init__(self, order: float, after_backward: Callable[[], None] = lambda: None) -> None:
        self._order = order
        self._after_backward = after_backward
        self._in_flight: collections.deque[tuple[torch.Event, torch.Tensor, list[Judge]]]
        self._in_flight = collections.deque()
        self._lock = threading.RLock()
        self._touched: dict[int, list[tuple[torch.Tensor, Judge]]] = {}
        atexit.register(self._judge_at_exit)

    def watch(self, parameter: torch.Tensor, judge: Judge) -> None:
        """Samples the parameter's gradient at the end of every backward pass that reaches it."""
        parameter.register_post_accumulate_grad_hook(functools.partial(self._note, judge))

    def measure(self, samples: Iterable[tuple[torch.Tensor, Judge]]) -> None:
        if npu.is_current_stream_capturing():
            return
        groups = collections.defaultdict(list)
        for tensor, judge in samples:
            dense = tensor if type(tensor) is torch.Tensor else _local(tensor)
            dense = dense._values() if dense.is_sparse else dense
            if dense.numel():
                groups[dense.device, dense.dtype].append((dense, judge))
        for (device, dtype), group in groups.items():
            tensors, judges = zip(*group, strict=True)
            with torch.no_grad():
                wide = torch.float32 if dtype == torch.float16 else None
                norms = torch.stack(torch._foreach_norm(tensors, self._order, dtype=wide))
                if device.type != "npu":
                    self._deliver(norms, list(judges))
                    continue
                on_host = norms.to("cpu", non_blocking=True)
            self._in_flight.append((npu.current_stream(device).record_event(), on_host, [*judges]))
        self.judge_arrived()

    def judge_arrived(self) -> None:
        with self._lock:
            while self._in_flight and self._in_flight[0][0].query():
                self._deliver(*self._in_flight.popleft()[1:])

    @staticmethod
    def _deliver(norms: torch.Tensor, judges: list[Judge]) -> None:
        for judge, norm in zip(judges, norms.tolist(), strict=True):
            judge(norm)

    def _judge_at_exit(self) -> None:
        if self._in_flight and npu.is_initialized():
            try:
                for event, _, _ in list(self._in_flight):
                    event.synchronize()
                self.judge_arrived()
            except RuntimeError as error:  # Python would print it, and exit with status 0.
                _C._fail_at_exit(str(error))

    # This runs for every watched parameter, so it does as little as it can.
    def _note(self, judge: Judge, parameter: torch.Tensor) -> None:
        task = torch._C._current_graph_task_id()
        if task not in self._touched:
            self._touched[task] = []
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(functools.partial(self._end_backward, task))
        self._touched[task].append((parameter, judge))

    def _end_backward(self, task: int) -> None:
        samples = []
        for parameter, judge in self._touched.pop(task, []):
            # Megatron moves gradients to a buffer of its own.
            grad = (
                getattr(parameter, "main_grad", None) if parameter.grad is None else parameter.grad
            )
            if grad is not None:
                samples.append((grad, judge))
        self.measure(samples)
        self._after_backward()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own shard: its norm would need the other ranks."""
    return getattr(tensor, "_local_tensor", tensor)
