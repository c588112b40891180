"""`auto_dispatch_capture`: a task group behind an ExternalEvent for each handled operator."""

import collections
import dataclasses
import functools
from typing import Any

import torch

from torch_npu import _C
from torch_npu.npu import _task_groups
from torch_npu.npu._calls import Arguments, Operator, Options, by_name
from torch_npu.npu._npugraph_handlers.npugraph_handler import (
    NpuGraphOpHandler,
    handler_of,
    lengths_of,
)
from torch_npu.npu._task_groups import Call, TaskGroup
from torch_npu.npu.streams import ExternalEvent, Stream, current_stream
from torch_npu.utils._error_code import ErrCode, graph_error


@dataclasses.dataclass
class DispatchRecord:
    handler: type[NpuGraphOpHandler]
    op_cache_entry: Operator
    args: list[Any]
    kwargs: Options
    handle: TaskGroup
    event: ExternalEvent


class _Input(collections.UserDict[str, Any]):
    """One dict of an update, which notes the keys that a handler takes."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.taken: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.taken.add(key)
        return super().__getitem__(key)


@functools.cache
def _update_stream(device: torch.device) -> Stream:
    return Stream(device)


class AutoDispatch(_task_groups.EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph_dispatch_records: list[DispatchRecord] = []
        self._device: torch.device | None = None
        self._fixed: dict[str, Operator] = {}  # Lengths that were given where no update reaches.

    @property
    def update_stream(self) -> Stream:
        return _update_stream(self._device or current_stream().device)

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Arguments = (), kwargs: Options | None = None
    ) -> Any:
        kwargs = kwargs or {}
        stream = current_stream()
        graph = _C._graph_of(stream)
        if graph is None or _task_groups.is_open(stream):
            return func(*args, **kwargs)
        handler = handler_of(func, args)
        if handler is None:
            for name in lengths_of(func):
                if by_name(func, args, kwargs).get(name) is not None:
                    self._fixed[name] = func
            return func(*args, **kwargs)

        self._device = stream.device
        func, args, kwargs = handler.prepare_capture(func, args, kwargs)
        event, group = ExternalEvent(), TaskGroup()
        event.wait(stream)
        graph.begin_task_group()
        try:
            result = group.capture(func, args, kwargs)
        finally:
            graph.end_task_group(group.launch)

        call = group.calls[0]
        tensors = [each.name for each in func._schema.arguments if "Tensor" in str(each.type)]
        kept = {k: handler.record_wrap_kwarg(k, value, tensors) for k, value in call.kwargs.items()}
        self.graph_dispatch_records.append(
            DispatchRecord(handler, func, list(call.args), kept, group, event)
        )
        return handler.postprocess_result(result, kwargs)

    def update(self, inputs: list[dict[str, Any]]) -> None:
        records = self.graph_dispatch_records
        if not (isinstance(inputs, list | tuple) and all(isinstance(i, dict) for i in inputs)):
            raise TypeError(
                f"cpu_update_input must be a list of dicts, got {inputs!r}"
                + graph_error(ErrCode.TYPE)
            )
        if len(inputs) not in (1, len(records)):
            raise RuntimeError(
                f"cpu_update_input must have one dict, or one for each of the {len(records)} "
                f"operators that can be updated, got {len(inputs)}" + graph_error(ErrCode.PARAM)
            )
        drafts = [
            dataclasses.replace(record, args=list(record.args), kwargs=dict(record.kwargs))
            for record in records
        ]
        given: list[Any] = [_Input(each) for each in inputs]
        for i, draft in enumerate(drafts):
            draft.handler.update_args(draft, given[i % len(given)])
        self._refuse_dropped_keys(inputs, [each.taken for each in given])

        for record, draft in zip(records, drafts, strict=True):
            results = record.handle.calls[0].results
            call = Call(draft.op_cache_entry, draft.args, draft.kwargs, results)
            record.handle.calls = [call]
            vars(record).update(vars(draft), args=list(call.args), kwargs=dict(call.kwargs))
        # Last to first, so that a replay that is waiting goes on only when all are there.
        for record in reversed(records):
            record.event.record(self.update_stream)

    def _refuse_dropped_keys(self, inputs: list[dict[str, Any]], taken: list[set[str]]) -> None:
        """A dict may hold keys for other operators too, as long as it has one for its own."""
        anywhere = set[str]().union(*taken)
        if not anywhere.issuperset(key for keys in inputs for key in keys):
            anywhere.update(*self._keys().values())
        for keys, here in zip(inputs, taken, strict=True):
            for key in keys:
                if key in self._fixed:
                    why = f"{self._fixed[key]} was captured with it, and has no handler"
                elif not here or key not in anywhere:
                    why = f"its operators take {self._keys() or 'no update'}"
                else:
                    continue
                _C._refuse("graph-update-key", f"update: the graph would drop {key!r}: {why}")

    def _keys(self) -> dict[str, list[str]]:
        operators = {
            record.op_cache_entry: record.handler for record in self.graph_dispatch_records
        }
        return {
            func.__name__: [key for *_, key in handler._specs_of(func)]
            for func, handler in operators.items()
        }
