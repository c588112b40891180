"""Replays a compiled graph as an NPUGraph.

A recording serves the calls that have the same sizes, the same numbers and, for the arguments that
it uses in place, the same addresses. The first such call runs directly, and the second is captured.
Other arguments are copied in. Results are copied out, so that no later replay can change them. The
exception is what a forward pass saves for its backward pass: a recording is not replayed while that
is alive.
"""

import dataclasses
import logging
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from torch_npu import _C
from torch_npu._compile.graphs import (
    Boxed,
    all_nodes,
    boxed,
    devices_of,
    stream_index,
    tensors_in,
    value_of,
    waits_for_values,
    written_arguments,
)
from torch_npu.npu import _devices, graphs

CAPTURE_LIMIT = 64

_log = logging.getLogger("torch_npu.npugraphs")
_lock = threading.RLock()
# A tensor over another's storage, of which autograd knows nothing. The offset is relative.
_alias: Callable[..., Tensor] = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]

# For each stream, the recordings whose results are all copied out. They can share their memory.
_sharing: dict[int, "weakref.WeakSet[_Recording]"] = {}


@dataclasses.dataclass(frozen=True)
class Role:
    """What AOTAutograd knows of a graph."""

    static: Collection[int] = ()  # The arguments that seldom move, as parameters do.
    first_saved: int | None = None  # The results from here on are for the backward pass.

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Role":
        """From the arguments of Inductor's compile_fx_inner."""
        context = TracingContext.try_get()
        saves = not (settings.get("is_backward") or settings.get("is_inference"))
        first_saved = (
            context.fw_metadata.num_forward if saves and context and context.fw_metadata else None
        )
        return Role(settings.get("static_input_idxs", ()), first_saved)


def replayed(run: Boxed, gm: GraphModule, role: Role, limit: int = CAPTURE_LIMIT) -> Boxed:
    """`run` computes what `gm`, a graph of npu tensors, does."""
    if limit == 0:
        return run
    if reason := _why_not_captured(gm):
        _log.info("Not capturing a graph that %s", reason)
        return run
    replayer = _Replayer(run, gm, role, limit)

    def call(arguments: list[Any]) -> Any:
        return replayer(arguments)

    return boxed(call)


def _why_not_captured(gm: GraphModule) -> str | None:
    if [device.type for device in devices_of(gm)] != ["npu"]:
        return "is not all on one npu device"
    values = [value_of(node) for node in all_nodes(gm)]
    if waits_for_values(gm) or any(map(free_unbacked_symbols, tensors_in(values))):
        return "waits for values"
    for node in all_nodes(gm):
        if stream_index(node) is not None or getattr(node.target, "namespace", "") == "streams":
            return "uses streams or events"
        if getattr(node.target, "__name__", "") in ("cond", "while_loop", "with_effects"):
            return f"calls {node.target}"
    return None


class _Replayer:
    def __init__(self, run: Boxed, gm: GraphModule, role: Role, limit: int) -> None:
        values = [value_of(node) for node in gm.graph.find_nodes(op="placeholder")]
        tensors = {i for i, value in enumerate(values) if isinstance(value, Tensor)}
        in_place = tensors & {*role.static, *written_arguments(gm)}
        self.run, self.first_saved = run, role.first_saved
        self.device = devices_of(gm).pop().index
        self.copied = sorted(tensors - in_place)
        self.in_place = sorted(in_place)
        self._numbers = [i for i in range(len(values)) if i not in tensors]
        self._resizable = [i for i in sorted(tensors) if free_symbols(values[i])]
        self._captures_left = limit
        self._recordings: dict[tuple[Any, ...], list[_Recording]] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        if graphs.is_current_stream_capturing():
            return self.run(arguments)
        stream = _C._npu_getCurrentRawStream(self.device)
        key = (
            stream,
            *[arguments[i].data_ptr() for i in self.in_place],
            *[arguments[i] for i in self._numbers],
            *[(arguments[i].shape, arguments[i].stride()) for i in self._resizable],
        )
        with _lock:
            if recording := self._recording_for(key, arguments, stream):
                return recording.replay(arguments)
        return self.run(arguments)

    def _recording_for(
        self, key: tuple[Any, ...], arguments: list[Any], stream: int
    ) -> "_Recording | None":
        recordings = self._recordings.get(key)
        if recordings is None:
            if len(self._recordings) > 16 * CAPTURE_LIMIT:  # Forget the calls that came only once.
                self._recordings = {key: kept for key, kept in self._recordings.items() if kept}
            self._recordings[key] = []
            return None
        free = next((one for one in recordings if not one.is_busy()), None)
        if free is not None or self._captures_left <= 0:
            return free
        try:
            recordings.append(_Recording(self, arguments, stream))
        except RuntimeError as error:  # A capture runs nothing, so the direct call is still open.
            _log.warning("Not capturing a compiled graph: %s", error)
            self._captures_left = 0
            return None
        self._captures_left -= 1
        return recordings[-1]


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _without_repeats(tensor: Tensor) -> Tensor:
    """copy_ refuses a destination that was expanded."""
    sizes = [
        size if stride else min(size, 1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return _alias(tensor, tuple(sizes), tensor.stride(), 0)


class _Recording:
    def __init__(self, owner: _Replayer, arguments: list[Any], stream: int) -> None:
        inputs = list(arguments)
        for i in owner.in_place:  # A graph that owned them would keep a forward pass busy.
            inputs[i] = _C._weak_ref_tensor(inputs[i])
        for i in owner.copied:
            inputs[i] = inputs[i].new_empty_strided(inputs[i].shape, inputs[i].stride())
        self._copied = owner.copied
        self._expanded = any(0 in inputs[i].stride() for i in owner.copied)
        self._buffers = [_without_repeats(inputs[i]) for i in owner.copied]

        sharers = _sharing.setdefault(stream, weakref.WeakSet())
        sharer = next(iter(sharers), None) if owner.first_saved is None else None
        pool = sharer._graph.pool() if sharer else None
        self._graph: graphs.NPUGraph = graphs.NPUGraph()
        with (
            _devices.device(owner.device),
            graphs.graph(self._graph, pool, capture_error_mode="thread_local"),
        ):
            results = list(owner.run(list(inputs)))
        self._plan_results(results, inputs, owner)
        if owner.first_saved is None:
            sharers.add(self)
        del inputs, results
        self._idle_counts = [torch._C._storage_Use_Count(one) for one in self._saved_storages]

    def _plan_results(self, results: list[Any], inputs: list[Any], owner: _Replayer) -> None:
        """Each tensor is a view of an argument, of a copy of its storage, or of that storage."""
        positions = {_storage(one): i for i, one in enumerate(inputs) if isinstance(one, Tensor)}
        wholes: dict[tuple[int, torch.dtype], int] = {}
        self._wholes: list[Tensor] = []
        self._kept: list[Tensor] = []
        self._constants = [None if isinstance(one, Tensor) else one for one in results]
        self._views: list[tuple[int, int, int, tuple[int, ...], tuple[int, ...], int]] = []
        for i, result in enumerate(results):
            if not isinstance(result, Tensor):
                continue
            saved = owner.first_saved is not None and i >= owner.first_saved
            source = positions.get(_storage(result))
            is_argument = source is not None and inputs[source].dtype == result.dtype
            if source is not None and is_argument and not (saved and source in owner.copied):
                place = 0, source, result.storage_offset() - inputs[source].storage_offset()
            elif saved:
                place = 1, len(self._kept), 0
                self._kept.append(result)
            else:
                index = wholes.setdefault((_storage(result), result.dtype), len(wholes))
                if index == len(self._wholes):
                    count = result.untyped_storage().nbytes() // result.itemsize
                    self._wholes.append(_alias(result, (count,), (1,), -result.storage_offset()))
                place = 2, index, result.storage_offset()
            self._views.append((i, *place[:2], tuple(result.shape), result.stride(), place[2]))
        self._saved_storages = list({_storage(one) for one in self._kept})

    def is_busy(self) -> bool:
        return list(map(torch._C._storage_Use_Count, self._saved_storages)) != self._idle_counts

    def replay(self, arguments: list[Any]) -> list[Any]:
        if self._copied:
            given = [arguments[i] for i in self._copied]
            torch._foreach_copy_(
                self._buffers, [*map(_without_repeats, given)] if self._expanded else given
            )
        self._graph.replay()
        copies = [torch.empty_like(whole) for whole in self._wholes]
        if copies:
            torch._foreach_copy_(copies, self._wholes)

        bases = arguments, self._kept, copies
        results = self._constants.copy()
        for i, kind, index, sizes, strides, offset in self._views:
            results[i] = _alias(bases[kind][index], sizes, strides, offset)
        arguments.clear()
        return results
