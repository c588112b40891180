"""What optimizers, schedulers and scalers keep in Python, where no replay can follow it.

src/torch/graph/inputs.h does the same for tensors.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_npu import _C
from torch_npu._patches import Patch
from torch_npu.npu.streams import current_stream

_Table = dict[Any, Any]


def _frozen(value: object) -> object:
    """What a capture takes of a value. Of an npu tensor, that is which one it is."""
    if isinstance(value, list | tuple):
        return [*map(_frozen, value)]
    if isinstance(value, Tensor):
        return value.tolist() if value.is_cpu else id(value)
    return value if isinstance(value, int | float | str | None) else id(value)


def _tables(optimizer: Optimizer) -> Iterator[_Table]:
    yield from optimizer.param_groups
    yield from optimizer.state.values()


def _counters(optimizer: Optimizer) -> _Table:
    return {key: value for key, value in vars(optimizer).items() if type(value) in (int, float)}


def _contents(optimizer: Optimizer) -> dict[tuple[int, Any], object]:
    tables = [(0, _counters(optimizer)), *((id(table), table) for table in _tables(optimizer))]
    return {(place, key): _frozen(table[key]) for place, table in tables for key in table}


def _settings(optimizer: Optimizer) -> list[_Table]:
    keys = optimizer.defaults
    return [{key: _frozen(group.get(key)) for key in keys} for group in optimizer.param_groups]


class _Snapshot:
    """An optimizer before its first captured step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.contents = _contents(optimizer)
        self._counters, self._state = _counters(optimizer), dict(optimizer.state)
        self._tables = [(table, table.copy()) for table in _tables(optimizer)]
        self._on_cpu = [
            (value, value.detach().clone())
            for table in _tables(optimizer)
            for value in table.values()
            if isinstance(value, Tensor) and value.is_cpu
        ]

    def restore(self, optimizer: Optimizer) -> None:
        vars(optimizer).update(self._counters)
        for table, entries in [(optimizer.state, self._state), *self._tables]:
            table.clear()
            table.update(entries)
        for tensor, values in self._on_cpu:
            tensor.detach().copy_(values)


class HostState:
    """Watches one capture, and checks before each replay that its optimizers are as they were."""

    def __init__(self, graph: _C._Graph) -> None:
        self._refusal: str | None = None
        self._before: dict[Optimizer, _Snapshot] = {}
        self._captured: list[tuple[weakref.ref[Optimizer], _Table, list[_Table]]] = []
        self._patch: Patch = next(iter(_capturing.values()))._patch if _capturing else _install()
        _capturing[graph] = self

    def end(self, graph: _C._Graph) -> None:
        """Raises again if the capture went on after a refusal."""
        del _capturing[graph]
        if not _capturing:
            self._patch.undo()
        if self._refusal is not None:
            raise RuntimeError(self._refusal)

    def settle(self, kept: bool) -> None:
        """The steps of a capture that is dropped never run, so they must not count."""
        while self._before:
            optimizer, snapshot = self._before.popitem()
            if not kept:
                snapshot.restore(optimizer)

    def check(self) -> None:
        for reference, state, settings in self._captured:
            if (optimizer := reference()) is None:
                continue
            now = _settings(optimizer)
            if optimizer.state is not state:
                change = "has loaded another state"
            elif len(now) != len(settings):
                change = "has other parameter groups"
            elif now != settings:
                old, new = next(p for p in zip(settings, now, strict=True) if p[0] != p[1])
                key = next(key for key in old if old[key] != new.get(key))
                change = f"has another {key}, {new.get(key)} in place of {old[key]},"
            else:
                continue
            name = type(optimizer).__name__
            _C._refuse("graph-stale-input", f"replay: {name} {change} since its step was captured")

    def refuse(self, detail: str) -> None:
        try:
            _C._refuse("graph-host-state", f"capture: {detail}")
        except RuntimeError as error:
            self._refusal = str(error)
            raise

    def before_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._before:
            self._before[optimizer] = _Snapshot(optimizer)
            self._captured.append((weakref.ref(optimizer), optimizer.state, _settings(optimizer)))

    def after_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._before:
            return
        before, now = self._before[optimizer].contents, _contents(optimizer)
        made = {str(key) for place, key in now if before.get((place, key)) != now[place, key]}
        if made:
            keys = ", ".join(sorted(made))
            self.refuse(f"{type(optimizer).__name__}.step sets {keys} on the host")


_capturing: dict[_C._Graph, HostState] = {}


def _current() -> HostState | None:
    if torch.compiler.is_compiling() or not _capturing:
        return None
    graph = _C._graph_of(current_stream())
    return None if graph is None else _capturing.get(graph)


def _hook(action: Callable[[HostState, Optimizer], None]) -> Callable[..., None]:
    def hook(optimizer: Optimizer, *_call: object) -> None:
        if state := _current():
            action(state, optimizer)

    return hook


def _refused(method: Callable[..., Any], detail: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def refused(*args: Any, **kwargs: Any) -> Any:
        if state := _current():
            state.refuse(detail)
        return method(*args, **kwargs)

    return refused


def _install() -> Patch:
    """For as long as any capture lasts."""
    patch = Patch("Schedulers and scalers have no hooks.")
    for owner, name, detail in (
        (lr_scheduler._enable_get_lr_call, "__enter__", "a scheduler counts its steps on the host"),
        (torch.amp.GradScaler, "_lazy_init_scale_growth_tracker", "a GradScaler makes its scale"),
    ):
        patch.set(owner, **{name: _refused(getattr(owner, name), detail)})
    return patch


def _outside_captures(check: Callable[[Optimizer], None]) -> Callable[[Optimizer], None]:
    def checked(optimizer: Optimizer) -> None:
        if not torch.compiler.is_compiling() and not _capturing:
            check(optimizer)

    return checked


# These stay: if they came with a capture, a compiled step would compile again inside it.
Patch("The optimizers' own check of a capture sees those of the cuda engine only.").set(
    Optimizer,
    **{
        name: _outside_captures(check)
        for name, check in vars(Optimizer).items()
        if name.endswith("_graph_capture_health_check")
    },
)
register_optimizer_step_pre_hook(_hook(HostState.before_step))
register_optimizer_step_post_hook(_hook(HostState.after_step))
