"""Task groups: calls that a graph makes afresh at each replay, so that they can be replaced."""

import dataclasses
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu import _C
from torch_npu._records import record_of
from torch_npu.npu._calls import Arguments, Operator, Options, launches_work, written_arguments
from torch_npu.npu.streams import current_stream
from torch_npu.utils._error_code import ErrCode, graph_error

_FUNCTIONAL = object()
_COPIES = (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)


def _error(message: str) -> RuntimeError:
    return RuntimeError(message + graph_error(ErrCode.PARAM))


def _given_results(func: Operator, args: Arguments, kwargs: Options) -> Any:
    """What the call returns, if that is nothing or its own arguments; else _FUNCTIONAL."""
    schema = func._schema
    if not schema.returns:
        return None
    if isinstance(kwargs.get("out"), list | tuple):
        return tuple(kwargs["out"])
    if any(result.alias_info is None for result in schema.returns):
        return _FUNCTIONAL
    written = written_arguments(func, args, kwargs)
    return written[0] if len(schema.returns) == 1 else tuple(written[-len(schema.returns) :])


def _checked_results(func: Operator, args: Arguments, kwargs: Options) -> Any:
    """Makes the call, or only its checks if it is attention into given tensors.

    On the host, attention is many steps for each sequence, all of which the capture would drop.
    """
    record, results = record_of(func), _given_results(func, args, kwargs)
    if record is None or record.family != "attention" or results is _FUNCTIONAL:
        return func(*args, **kwargs)

    def without_bytes(x: torch.Tensor) -> torch.Tensor:
        return x if x.is_cpu else x.new_empty_strided(x.shape, x.stride(), device="meta")

    shapes, options = tree_map_only(torch.Tensor, without_bytes, (args, kwargs))
    func(*shapes, **options)
    return results


@dataclasses.dataclass
class Call:
    func: Operator
    args: Arguments
    kwargs: Options
    results: Any = None  # Where later work looks for them, unless they are arguments.
    replaceable: bool = True  # False for one on another stream of the capture.

    def __post_init__(self) -> None:
        self.args, self.kwargs = tree_map_only(torch.Tensor, self._kept, (self.args, self.kwargs))

    def _kept(self, tensor: torch.Tensor) -> torch.Tensor:
        """A host argument counts with the values that it has now, unless the stream copies it."""
        by_value = tensor.is_cpu and not (self.func in _COPIES and tensor.is_pinned())
        return tensor.clone() if by_value else tensor.detach()

    def launch(self) -> None:
        results = self.func(*self.args, **self.kwargs)
        if self.results is None:
            return
        for target, result in zip(tree_leaves(self.results), tree_leaves(results), strict=True):
            if isinstance(target, torch.Tensor):
                if (target.shape, target.dtype) != (result.shape, result.dtype):
                    raise _error(
                        f"{self.func}: an update cannot change the shape or dtype of a result, "
                        f"got {result.dtype} {list(result.shape)} in place of "
                        f"{target.dtype} {list(target.shape)}"
                    )
                target.copy_(result)


class TaskGroup:
    """The handle that graph_task_group_end returns."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def capture(
        self, func: Operator, args: Arguments, kwargs: Options, replaceable: bool = True
    ) -> Any:
        """The graph drops the call's work, but it checks the arguments and makes the results."""
        results = _checked_results(func, args, kwargs)
        call = Call(func, args, kwargs, replaceable=replaceable)
        if func is torch.ops.aten._to_copy.default and results.is_cpu:
            call = Call(_COPIES[0], (results, args[0], True), {}, replaceable=replaceable)
        elif _given_results(func, args, kwargs) is _FUNCTIONAL:
            call.results = tree_map_only(torch.Tensor, torch.Tensor.detach, results)
        self.calls.append(call)
        return results

    def launch(self) -> None:
        if any(each.update is not None and each.group is self for each in list(_open.values())):
            raise _error(
                "replay: a task group's update has begun, and graph_task_update_end is due"
            )
        for call in self.calls:
            call.launch()


_C._NPUTaskGroupHandle = TaskGroup


class _Update:
    def __init__(self, group: TaskGroup) -> None:
        self.calls: list[Call] = []
        self.failed = False
        self.replaced = [call for call in group.calls if call.replaceable]
        self._with_results = [call for call in self.replaced if call.results is not None]

    def take(self, func: Operator, args: Arguments, kwargs: Options) -> Any:
        call = Call(func, args, kwargs)
        self.calls.append(call)
        results = _given_results(func, args, kwargs)
        if results is not _FUNCTIONAL:
            return results
        if not self._with_results or self._with_results[0].func is not func:
            self.failed = True
            raise _error(f"{func} returns new tensors, and the task group has no such call here")
        call.results = self._with_results.pop(0).results
        return tree_map_only(torch.Tensor, torch.Tensor.detach, call.results)


class EagerMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would import Dynamo.


class _Interceptor(EagerMode):
    """Hands the calls that launch work on one stream to its task group, or to an update of that."""

    def __init__(self, stream: torch.Stream, group: TaskGroup, update: _Update | None) -> None:
        super().__init__()
        self.stream, self.group, self.update = stream, group, update

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Arguments = (), kwargs: Options | None = None
    ) -> Any:
        kwargs = kwargs or {}
        stream = current_stream(self.stream.device)
        if launches_work(func, args, kwargs):
            if self.update is None and _C._graph_of(stream) is _C._graph_of(self.stream):
                return self.group.capture(func, args, kwargs, replaceable=stream == self.stream)
            if self.update is not None and stream == self.stream:
                return self.update.take(func, args, kwargs)
        return func(*args, **kwargs)


_open: dict[torch.Stream, _Interceptor] = {}


def is_open(stream: torch.Stream) -> bool:
    return stream in _open


def _enter(interceptor: _Interceptor) -> None:
    _open[interceptor.stream] = interceptor
    interceptor.__enter__()


def _leave(stream: torch.Stream) -> _Interceptor:
    interceptor = _open.pop(stream)
    interceptor.__exit__(None, None, None)
    return interceptor


def abandon(graph: _C._Graph) -> None:
    """Closes the groups that a capture has left open."""
    for stream in [stream for stream in reversed(_open) if _C._graph_of(stream) is graph]:
        _leave(stream)


def graph_task_group_begin(stream: torch.Stream) -> None:
    """During capture: the calls on `stream` from here to the group's end can be replaced later."""
    graph = _C._graph_of(stream)
    if graph is None:
        raise _error("graph_task_group_begin: the stream is not capturing a graph")
    graph.begin_task_group()
    _enter(_Interceptor(stream, TaskGroup(), None))


def graph_task_group_end(stream: torch.Stream) -> TaskGroup:
    graph = _C._graph_of(stream)
    if graph is None or stream not in _open:
        raise _error("graph_task_group_end: no task group has begun on the stream")
    group = _leave(stream).group
    graph.end_task_group(group.launch)
    return group


def graph_task_update_begin(stream: torch.Stream, handle: TaskGroup) -> None:
    """The calls on `stream` from here to the update's end do not run, but replace the group's."""
    if not isinstance(handle, TaskGroup):
        raise TypeError(
            f"handle must come from graph_task_group_end, got {handle!r}"
            + graph_error(ErrCode.TYPE)
        )
    if stream in _open or _C._graph_of(stream) is not None:
        raise _error("graph_task_update_begin: the stream is already updating or capturing")
    _enter(_Interceptor(stream, handle, _Update(handle)))


def graph_task_update_end(stream: torch.Stream) -> None:
    update = _open[stream].update if stream in _open else None
    if update is None:
        raise _error("graph_task_update_end: no update has begun on the stream")
    group = _leave(stream).group
    if update.failed:
        return
    if len(update.calls) != len(update.replaced):
        raise _error(
            f"An update must make as many calls as its task group, {len(update.replaced)}, "
            f"got {len(update.calls)}"
        )
    new = iter(update.calls)
    group.calls = [next(new) if call.replaceable else call for call in group.calls]
